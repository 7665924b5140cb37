"""The benchmark's `resnet`. It is not among towers/check/models.py, since it needs a private class of TensorFlow."""

import tensorflow as tf
from tensorflow.python.ops import variable_scope

import towers
from towers.check.models import CLASSES


class SlimResNet:
    """slim's ResNet v2 with three stages of two bottlenecks, on 32x32 images. It stands in for a Keras model."""

    input_shape, layers = (None, 32, 32, 3), ()

    def __init__(self) -> None:
        slim = towers.load_slim()
        from tf_slim.nets import resnet_v2

        def network(x: tf.Tensor) -> tf.Tensor:
            blocks = [resnet_v2.resnet_v2_block(f"block{n}", 8 << n, 2, 2) for n in range(3)]
            with slim.arg_scope(resnet_v2.resnet_arg_scope(weight_decay=0.0)):
                return tf.reshape(resnet_v2.resnet_v2(x, blocks, CLASSES)[0], [-1, CLASSES])

        self._network, self._store = network, variable_scope.EagerVariableStore()
        self(tf.zeros([2, 32, 32, 3]), training=True)
        self.trainable_weights = self._store.trainable_variables()

    def __call__(self, x: tf.Tensor, training: bool) -> tf.Tensor:
        with self._store.as_default(), tf.compat.v1.variable_scope("resnet", reuse=tf.compat.v1.AUTO_REUSE):
            return self._network(x)
