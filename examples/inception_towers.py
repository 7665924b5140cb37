"""slim's Inception v3 on two towers, with its variables on the CPU.

    python examples/inception_towers.py [PHOTO.jpg]

Builds the graph for two GPUs, and prints where its variables and convolutions are. Where there are two GPUs,
it also runs the photo through both towers.
"""

import collections
import sys
from pathlib import Path

import tensorflow as tf

import towers

slim = towers.load_slim()

from tf_slim.nets import inception  # noqa: E402

DEVICES = ["/gpu:0", "/gpu:1"]


def classify(images: tf.Tensor) -> tf.Tensor:
    with slim.arg_scope(inception.inception_v3_arg_scope()):
        logits, _ = inception.inception_v3(images, num_classes=1001, is_training=False)
    return logits


def build(jpeg: bytes) -> list[towers.Tower]:
    with tf.device("/cpu:0"):
        image = tf.image.resize(tf.image.decode_jpeg(jpeg, channels=3), [299, 299]) / 127.5 - 1
        images = tf.stack([image] * len(DEVICES))
    return towers.build_towers(classify, (images,), DEVICES, variable_device="/cpu:0", scope="TOWER")


def main(photo: str | None = None) -> tf.Graph:
    jpeg = Path(photo).read_bytes() if photo else tf.io.encode_jpeg(tf.zeros([299, 299, 3], tf.uint8)).numpy()
    with tf.Graph().as_default() as graph:
        built = build(jpeg)
        for device, count in collections.Counter(v.device for v in tf.compat.v1.global_variables()).items():
            print(f"{count} variables on {device}")
        for tower in built:
            devices = [
                op.device for op in graph.get_operations() if op.type == "Conv2D" and op.name.startswith(tower.scope)
            ]
            print(f"{tower.scope} has {len(devices)} convolutions on {', '.join(set(devices))}")
        if len(tf.config.list_physical_devices("GPU")) >= len(DEVICES):
            with tf.compat.v1.Session(config=towers.session_config()) as session:
                session.run(tf.compat.v1.global_variables_initializer())
                print("Logits:", [logits.shape for logits in session.run([tower.outputs for tower in built])])
    return graph


if __name__ == "__main__":
    main(*sys.argv[1:2])
