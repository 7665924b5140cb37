"""Small image data sets, written to disk. Class N's images are mostly of colour N."""

import numpy as np
import tensorflow as tf


def picture(label, seed, size=(20, 24)):
    pixels = np.random.default_rng(seed).integers(0, 90, (*size, 3), np.uint8)
    pixels[..., label % 3] += 150
    return pixels


def write_image_folder(root, classes=("red", "green"), each=6):
    for label, name in enumerate(classes):
        (root / name).mkdir(parents=True)
        for number in range(each):
            pixels = picture(label, number, (20 + number % 5, 24))
            (root / name / f"{number}.jpg").write_bytes(tf.io.encode_jpeg(pixels).numpy())
    return str(root)


def write_tfrecord(path, files, labels):
    with tf.io.TFRecordWriter(str(path)) as writer:
        for file, label in zip(files, labels, strict=True):
            example = tf.train.Example()
            example.features.feature["image/encoded"].bytes_list.value.append(file)
            example.features.feature["image/class/label"].int64_list.value.append(label)
            writer.write(example.SerializeToString())
