"""Regenerates the GPU kernel table that towers uses where TensorFlow is built without CUDA.

Run it on Linux after TensorFlow's version changes. It needs no GPU.
"""

import gzip
import sys

import tensorflow as tf

from towers.devices import kernels

if __name__ == "__main__":
    if not tf.test.is_built_with_cuda():
        sys.exit("This TensorFlow has no CUDA kernels. Run this on Linux x86-64, with the `tensorflow` wheel.")
    kernels.TABLE.write_bytes(gzip.compress(kernels.build_table(), mtime=0))
    print(f"Wrote {kernels.TABLE} from TensorFlow {tf.__version__}.")
