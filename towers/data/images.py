"""From stored inputs to a model's inputs: decoding, augmentation, scaling and resizing.

Every random choice comes from the example's own key, so it is the same in any block, thread or process.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from towers.data.decoding import decode_image
from towers.data.geometry import Augmentation, crop, flip_and_shift, is_per_pixel
from towers.data.keyed import call_keyed
from towers.data.preprocessor import Preprocessor
from towers.errors import TowersError
from towers.settings import describe


@dataclasses.dataclass(frozen=True)
class Pixels:
    """What a model expects of an image: its usual size, and `pixel * scale + offset` for pixels of 0 to 255.

    A model's own `preprocessor`, for images or for texts, takes the place of these. A factory's model `may_bring` one,
    which is known only once the model is made.
    """

    size: tuple[int, int] | None = None
    scale: float = 1 / 255
    offset: tuple[float, ...] = (0.0,)
    preprocessor: Preprocessor | None = None
    may_bring: bool = False


@dataclasses.dataclass(frozen=True)
class Preparation:
    """Labels and weights with an item for each pixel move with their image, unless they are `fixed_labels`.

    They are resized by nearest neighbour, which makes up no class. Only `continuous_labels` are interpolated.
    """

    encoded: bool
    size: tuple[int, int] | None
    pixels: Pixels
    augmentation: Augmentation
    preprocess: Callable[[Any, bool], Any] | None
    stored_shape: tuple[int, ...] | None = None
    fixed_labels: bool = False
    continuous_labels: bool = False

    def __call__(self, stored: Any, keys: tf.Tensor, training: bool) -> Any:
        """A batch of the model's inputs."""
        return self.batch((stored,), keys, training)[0]

    def batch(self, tensors: tuple[Any, ...], keys: tf.Tensor, training: bool) -> tuple[Any, ...]:
        """`tensors` are a batch's stored inputs, labels and any weights. A language model's labels are its texts."""
        own = self.pixels.preprocessor
        if own is None or own.takes_images:
            inputs = self._inputs(tensors[0], keys, training)
            targets = tensors[1:] if own or self.fixed_labels else self._targets(tensors, inputs, keys, training)
            return inputs, *targets
        if self.encoded:
            own.refuse_as_text("an image file")
        made = own.texts(self._inputs(tensors[0], keys, training))
        if not own.makes_labels:
            return made, *tensors[1:]
        tokens, labels, weights = made
        if len(tensors) == 3:
            if tensors[2].shape.rank != 1:
                raise TowersError(
                    f"A causal_lm's data has weights of shape {tensors[2].shape}. Give one for each text."
                )
            weights *= tf.cast(tensors[2], weights.dtype)[:, None]
        return tokens, labels, weights

    def _inputs(self, stored: Any, keys: tf.Tensor, training: bool) -> Any:
        """Works on the batch at once wherever it can, and on each example otherwise."""
        augmentation = self.augmentation if training else Augmentation()
        if self.encoded or self.preprocess or augmentation.crop < 1:
            inputs = self._each(stored, keys, training)
        else:
            inputs = self._finish(stored, batch_axes=1)
        if augmentation.flip or augmentation.shift:
            _require_images(inputs, (3, 4))
            inputs = flip_and_shift(inputs, keys, augmentation)
        return inputs

    def _targets(self, tensors: tuple[Any, ...], inputs: Any, keys: tf.Tensor, training: bool) -> tuple[Any, ...]:
        """The labels and weights of `tensors`, for the `inputs` that were made of its images."""
        augmentation = self.augmentation if training else Augmentation()
        if not self.size and augmentation == Augmentation():
            return tensors[1:]

        def moved(leaf: tf.Tensor) -> tf.Tensor:
            images = [each for each in tf.nest.flatten(tensors[0]) if is_per_pixel(leaf, each)]
            if not images:
                return leaf
            message = "An image and its labels differ in size. Give both one size, or set data.fixed_labels: true"
            same = tf.debugging.assert_equal(tf.shape(leaf)[1:3], tf.shape(images[0])[1:3], message)
            # Beside weights, interpolation would mix the labels that do not count into those that do.
            is_smooth = self.continuous_labels and leaf.dtype.is_floating and len(tensors) == 2
            with tf.control_dependencies([same]):
                leaf = self._resized_labels(leaf, keys, augmentation, is_smooth)
            if augmentation.shift and leaf.shape[1:3] != inputs.shape[1:3]:
                raise TowersError(
                    f"data.preprocess resizes the images to {inputs.shape[1:3]}, so a shift would move them and their "
                    f"labels of {leaf.shape[1:3]} by different amounts. Resize with data.image_size, or remove shift."
                )
            return flip_and_shift(leaf, keys, augmentation) if augmentation.flip or augmentation.shift else leaf

        return tf.nest.map_structure(moved, tensors[1:])

    def _resized_labels(
        self, labels: tf.Tensor, keys: tf.Tensor, augmentation: Augmentation, is_smooth: bool
    ) -> tf.Tensor:
        if not self.size and augmentation.crop == 1:
            return labels
        size, is_flat = self.size or tuple(labels.shape[1:3]), labels.shape.rank == 3

        def one(pair: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
            label, key = pair
            label = label[..., None] if is_flat else label
            label = crop(label, key, augmentation.crop) if augmentation.crop < 1 else label
            if is_smooth:
                label = tf.cast(tf.image.resize(label, size, antialias=bool(self.size)), labels.dtype)
            else:
                label = _nearest(label, size)
            return label[..., 0] if is_flat else label

        spec = tf.TensorSpec([*size, *labels.shape[3:]], labels.dtype)
        return tf.map_fn(one, (labels, keys), fn_output_signature=spec, parallel_iterations=16)

    def require_one_size(self, images: Any, batch_axes: int) -> None:
        if self.encoded and not all(leaf.shape[batch_axes:].is_fully_defined() for leaf in tf.nest.flatten(images)):
            raise TowersError("The images in a batch need one size. Set data.image_size, such as 224.")

    def from_files(self, stored: Any) -> "Preparation | None":
        """The same steps for image files, given the spec of the stored inputs. None unless those are images."""
        if self.encoded:
            return self
        if tf.nest.is_nested(stored) or stored.dtype != tf.uint8 or stored.shape.rank not in (3, 4):
            return None
        shape = tuple(stored.shape[1:])
        return dataclasses.replace(self, encoded=True, stored_shape=shape) if shape[2:] in ((), (1,), (3,)) else None

    def _decode(self, file: tf.Tensor) -> tf.Tensor:
        image = decode_image(file)
        if self.stored_shape is None:
            return image
        if self.stored_shape[2:] != (3,):
            image = tf.cast(tf.round(tf.image.rgb_to_grayscale(tf.cast(image, tf.float32))), tf.uint8)
        if None not in self.stored_shape:
            image = tf.saturate_cast(tf.round(tf.image.resize(image, self.stored_shape[:2], antialias=True)), tf.uint8)
        return image if self.stored_shape[2:] else image[..., 0]

    def _each(self, stored: Any, keys: tf.Tensor, training: bool) -> Any:
        specs = tf.nest.map_structure(lambda leaf: tf.TensorSpec(leaf.shape[1:], leaf.dtype), stored)
        function = tf.function(lambda example, key: self._one(example, key, training), autograph=False)
        one = function.get_concrete_function(specs, tf.TensorSpec([], tf.int64))
        results = tf.nest.map_structure(tf.TensorSpec.from_tensor, one.structured_outputs)
        if not self.pixels.may_bring:
            self.require_one_size(results, batch_axes=0)
        return tf.map_fn(lambda pair: one(*pair), (stored, keys), fn_output_signature=results, parallel_iterations=16)

    def _one(self, example: Any, key: tf.Tensor, training: bool) -> Any:
        if self.encoded:
            example = self._decode(example)
        if training and self.augmentation.crop < 1:
            _require_images(example, (3,))
            part = crop(example, key, self.augmentation.crop)
            keeps_size = self.size is None and example.shape.is_fully_defined()
            example = tf.cast(tf.image.resize(part, example.shape[:2]), example.dtype) if keeps_size else part
        return self._finish(self.preprocessed(example, key, training), batch_axes=0)

    def preprocessed(self, example: Any, key: tf.Tensor, training: bool) -> Any:
        """One example through the user's own function, if there is one."""
        if not self.preprocess:
            return example
        try:
            return call_keyed(key, self.preprocess, example, training)
        except Exception as error:
            raise TowersError(f"data.preprocess(image, training) failed: {describe(error)}") from error

    def _finish(self, inputs: Any, batch_axes: int) -> Any:
        own = self.pixels.preprocessor
        if own and own.takes_images:
            return own.images(inputs, batch_axes, self.size)
        if tf.nest.is_nested(inputs) or inputs.shape.rank - batch_axes not in (2, 3):
            if self.size:
                raise TowersError("data.image_size needs inputs that are images, but these are not. Remove it.")
            return inputs
        is_pixels = inputs.dtype == tf.uint8
        if self.size:
            flat = inputs.shape.rank - batch_axes == 2
            inputs = tf.image.resize(inputs[..., None] if flat else inputs, self.size, antialias=True)
        if is_pixels:
            inputs = tf.cast(inputs, tf.float32) * self.pixels.scale
            inputs = inputs + self.pixels.offset if any(self.pixels.offset) else inputs
        return inputs


def _nearest(label: tf.Tensor, size: tuple[int, ...]) -> tf.Tensor:
    """`tf.image.resize(method="nearest")`, which has no kernel for bool or the larger unsigned types."""
    for axis, length in enumerate(size):
        centres = (2 * tf.range(length, dtype=tf.int64) + 1) * tf.shape(label, tf.int64)[axis] // (2 * length)
        label = tf.gather(label, centres, axis=axis)
    return label


def _require_images(images: Any, ranks: tuple[int, ...]) -> None:
    if tf.nest.is_nested(images) or images.shape.rank not in ranks:
        raise TowersError("flip, shift and crop in data.args need inputs that are images, but these are not.")
