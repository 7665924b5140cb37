"""Writes a small training set from Fashion-MNIST, and its full test set, as folders of images.

python scripts/tools/fashion_folders.py fashion
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import tensorflow as tf

CLASSES = ("t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot")


def write(source: Path, prefix: str, folder: Path, per_class: int | None) -> None:
    images = np.frombuffer(gzip.decompress((source / f"{prefix}-images-idx3-ubyte.gz").read_bytes()), "u1", offset=16)
    labels = np.frombuffer(gzip.decompress((source / f"{prefix}-labels-idx1-ubyte.gz").read_bytes()), "u1", offset=8)
    images = images.reshape(-1, 28, 28, 1)
    for label, name in enumerate(CLASSES):
        (folder / name).mkdir(parents=True)
        for index in np.flatnonzero(labels == label)[:per_class]:
            (folder / name / f"{index}.png").write_bytes(tf.io.encode_png(images[index]).numpy())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="a new folder, which gets train/ and test/")
    parser.add_argument("--source", type=Path, default=Path("/usr/share/datasets/fashion-mnist"), help="the idx files")
    parser.add_argument("--per-class", type=int, default=100, help="how many of each class's first images to train on")
    args = parser.parse_args()
    if not (args.source / "train-images-idx3-ubyte.gz").is_file():
        parser.error(f"{args.source} has no Fashion-MNIST. Install Debian's dataset-fashion-mnist, or give --source.")
    if args.folder.exists():
        parser.error(f"{args.folder} exists. Name a new folder.")
    write(args.source, "train", args.folder / "train", args.per_class)
    write(args.source, "t10k", args.folder / "test", None)


if __name__ == "__main__":
    main()
