import tensorflow as tf


def noisy(image, training):
    image = tf.cast(image, tf.float32)
    return tf.image.random_flip_left_right(image) + tf.random.normal(tf.shape(image), 0, 0.1) if training else image
