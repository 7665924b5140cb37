"""How the installed TensorFlow differentiates a variance."""

import functools

import tensorflow as tf
from tensorflow.python.framework.smart_cond import smart_constant_value


@functools.cache
def variance_holds_the_mean() -> bool:
    """An older `tf.nn.moments` takes the mean for a constant. That changes no gradient, but does change its own.

    What stands in for it must do the same, or a gradient penalty would differ from one device's.
    """
    with tf.Graph().as_default():
        x = tf.constant([1.0, 2.0])
        (slopes,) = tf.gradients(tf.nn.moments(x, [0])[1], x)
        (curvatures,) = tf.gradients(slopes[0], x)
        return bool(smart_constant_value(curvatures[1]) == 0)
