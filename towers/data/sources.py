"""Opens the data that a config's `data` section names."""

import dataclasses
import functools
import zlib
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from towers.data.formats import arrays
from towers.data.formats.image_folder import read_image_folder
from towers.data.formats.tfrecord import read_tfrecord
from towers.data.geometry import Augmentation
from towers.data.holding_out import hold_out
from towers.data.images import Pixels, Preparation
from towers.data.label_checks import require_labels_follow
from towers.data.options import DataOptions
from towers.data.splits import TableSplit, describe_spec
from towers.data.stream import StreamSplit
from towers.data.table import Table
from towers.data.tabular.examples import read_tables
from towers.errors import TowersError
from towers.settings import call_with, load_function

Split = TableSplit | StreamSplit

_BUNDLED = {"digits": arrays.digits, "synthetic": arrays.synthetic}
_READERS = {
    "npz": arrays.read_npz,
    "idx": arrays.read_idx,
    "image_folder": read_image_folder,
    "tfrecord": read_tfrecord,
}
_COMPARED_ROWS = 128
_AUGMENTATIONS = [field.name for field in dataclasses.fields(Augmentation)]


@dataclasses.dataclass(frozen=True)
class Data:
    train: Split
    eval: Split | None
    class_names: tuple[str, ...] = ()

    @property
    def columns(self) -> list[str]:
        """The names of a table file's inputs, in the order in which the model gets them."""
        return [column.name for column in self.train.table.columns] if isinstance(self.train, TableSplit) else []


def open_data(options: DataOptions, pixels: Pixels, batch_size: int, seed: int, classifies: bool | None = None) -> Data:
    """`classifies` says whether the loss takes numbers in the labels for classes, if that is known."""
    data = _opened(options, pixels, batch_size, seed, classifies)
    if not options.fixed_labels:
        require_labels_follow(data.train)
    return data


def _opened(options: DataOptions, pixels: Pixels, batch_size: int, seed: int, classifies: bool | None) -> Data:
    keras.utils.set_random_seed(seed)
    preprocess = load_function("data.preprocess", options.preprocess) if options.preprocess else None
    prepare = Preparation(False, options.image_size, pixels, Augmentation(), preprocess)
    prepare = dataclasses.replace(prepare, fixed_labels=options.fixed_labels, continuous_labels=classifies is False)
    if options.factory:
        factory = load_function("data.factory", options.factory)

        def stream(split: str) -> StreamSplit | None:
            make = functools.partial(call_with, "data", factory, split, args=options.args)
            dataset = make()
            origin = f"data.factory's '{split}' data"
            if dataset is None and split == "eval":
                return None
            return StreamSplit(origin, dataset, prepare, split == "train", batch_size, seed, options.batched, make)

        return Data(stream("train"), stream("eval"))  # type: ignore[arg-type]

    if options.format == "table":
        _require_files(options)
        train, held_out = read_tables(options, classifies)
    else:
        augmentation = {key: value for key, value in options.args.items() if key in _AUGMENTATIONS}
        prepare = dataclasses.replace(prepare, augmentation=call_with("data", Augmentation, args=augmentation))
        others = {key: value for key, value in options.args.items() if key not in augmentation}
        train, held_out = _tables(options, others)
    if options.eval_fraction:
        train, held_out = hold_out(train, options.eval_fraction, seed, classifies)
    if train.encoded:
        prepare = dataclasses.replace(
            prepare, encoded=True, size=options.image_size or (None if preprocess else pixels.size)
        )
    data = Data(
        TableSplit(train, prepare, True, batch_size, seed),
        TableSplit(held_out, prepare, False, batch_size, seed) if held_out else None,
        train.class_names,
    )
    if data.eval and not preprocess and data.eval.spec != data.train.spec:
        raise TowersError(
            f"The inputs and labels of {train.origin} are {describe_spec(data.train.spec)}, but those of "
            f"{data.eval.origin} are {describe_spec(data.eval.spec)}. Store both the same way."
        )
    return data


def fingerprint(split: Split) -> dict[str, int] | None:
    """What changes when examples are added, removed or relabelled, as far as that is known without reading them."""
    if isinstance(split, StreamSplit):
        count = int(split.dataset.cardinality())
        return {"batches" if split.batched else "examples": count} if count >= 0 else None
    # One type for all, so that the same labels stored another way have the same checksum.
    checksum = zlib.crc32(np.ascontiguousarray(split.labels, "<f8").data)
    if split.table.chosen_rows is None:
        return {"examples": len(split.table), "labels": checksum}
    # Where rows are sorted by class, another choice of them has the same labels, and so has another order.
    checksum = zlib.crc32(np.ascontiguousarray(split.table.chosen_rows, "<i8").data, checksum)
    return {"examples": len(split.table), "labels": checksum, "inputs": checksum_of_some(split.table)}


def checksum_of_some(table: Table) -> int:
    """A checksum of the inputs in a sample of rows, spread over the table."""
    rows = np.linspace(0, len(table) - 1, min(len(table), _COMPARED_ROWS)).astype(np.int64)
    with tf.device("/cpu:0"):
        arrays = [leaf.numpy() for leaf in tf.nest.flatten(table.read(tf.constant(rows)))]
    return zlib.crc32(b"".join(b"".join(each.flat) if each.dtype == object else each.tobytes() for each in arrays))


def _tables(options: DataOptions, args: dict[str, object]) -> tuple[Table, Table | None]:
    if args and options.name != "synthetic":
        call_with("data", Augmentation, args=args)  # Names the key that it does not know.
    if options.name:
        train, held_out = (call_with("data", _BUNDLED[options.name], split, args=args) for split in ("train", "eval"))
        return train, held_out
    _require_files(options)
    read = _READERS[str(options.format)]
    train = read(str(options.train))
    held_out = ((other := read(options.eval)).held_out or other) if options.eval else train.held_out
    if held_out and held_out.class_names and train.class_names:
        _require_same_classes(train, held_out)
    return train, held_out


def _require_files(options: DataOptions) -> None:
    for key, path in (("train", options.train), ("eval", options.eval)):
        if path and options.format != "tfrecord" and not Path(path).exists():
            raise TowersError(
                f"data.{key}: there is no {path}. Correct it in the config, or with --set data.{key}=PATH."
            )


def _require_same_classes(train: Table, held_out: Table) -> None:
    if train.class_names != held_out.class_names:
        differences = [
            f"only {one.origin} has {', '.join(extra)}"
            for one, other in ((train, held_out), (held_out, train))
            if (extra := sorted(set(one.class_names) - set(other.class_names)))
        ]
        raise TowersError(
            f"Training and evaluation have different classes: {'; '.join(differences) or 'their order differs'}. "
            "Give both the same ones."
        )
