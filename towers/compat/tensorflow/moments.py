"""How the installed TensorFlow differentiates a variance."""

import functools

import tensorflow as tf
from tensorflow.python.framework.smart_cond import smart_constant_value


@functools.cache
def variance_holds_the_mean() -> bool:
    """Whether `tf.nn.moments` stops the gradient through the mean, as older versions do.

    That changes only second derivatives. Our replacement must do the same, or a gradient penalty would differ from
    one device's.
    """
    with tf.Graph().as_default():
        x = tf.constant([1.0, 2.0])
        (slopes,) = tf.gradients(tf.nn.moments(x, [0])[1], x)
        (curvatures,) = tf.gradients(slopes[0], x)
        return bool(smart_constant_value(curvatures[1]) == 0)
