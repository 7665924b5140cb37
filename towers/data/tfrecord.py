"""TFRecord files of images with slim's keys, indexed so that records can be read in any order."""

import glob
from pathlib import Path

import numpy as np
import tensorflow as tf

from towers.data.table import Table
from towers.errors import TowersError

_IMAGE, _LABEL = "image/encoded", "image/class/label"
_FEATURES = {_IMAGE: tf.io.FixedLenFeature([], tf.string), _LABEL: tf.io.FixedLenFeature([], tf.int64)}
_HEADER_BYTES, _FOOTER_BYTES = 12, 4


def read_tfrecord(path: str) -> Table:
    """`path` is a file, a folder or a pattern. One pass checks every record, and notes its place and label."""
    files = _files(path)
    lengths, labels = zip(*map(_scan, files), strict=True)
    firsts = np.cumsum([0, *map(len, lengths)])
    if not firsts[-1]:
        raise TowersError(f"{path} has no records.")
    sizes = np.concatenate(lengths)
    starts = np.concatenate([np.cumsum(n + _HEADER_BYTES + _FOOTER_BYTES) - n - _FOOTER_BYTES for n in lengths])

    def file_of(row: int) -> int:
        return int(np.searchsorted(firsts, row, side="right")) - 1

    def record(row: int) -> bytes:
        with files[file_of(row)].open("rb", buffering=0) as file:
            file.seek(starts[row])
            return file.read(sizes[row])

    def read(rows: tf.Tensor) -> tf.Tensor:
        records = tf.numpy_function(lambda rows: np.array([record(row) for row in rows], object), [rows], tf.string)
        return tf.io.parse_example(tf.ensure_shape(records, rows.shape), _FEATURES)[_IMAGE]

    def name_row(row: int) -> str:
        return f"{files[file_of(row)]}, record {row - firsts[file_of(row)]}"

    return Table(path, np.concatenate(labels), read, name_row, encoded=True, class_names=_class_names(files[0].parent))


def _files(path: str) -> list[Path]:
    if Path(path).is_file():
        return [Path(path)]
    found = Path(path).iterdir() if Path(path).is_dir() else map(Path, glob.glob(path))  # noqa: PTH207
    files = [file for file in found if file.is_file() and file.name[0] != "." and file.suffix not in (".txt", ".json")]
    if not files:
        raise TowersError(f"No file matches {path}. Give a TFRecord file, a folder of them, or a pattern with *.")
    return sorted(files)


def _scan(file: Path) -> tuple[np.ndarray, np.ndarray]:
    lengths, labels = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    try:
        with tf.device("/cpu:0"):
            for records in tf.data.TFRecordDataset(str(file)).batch(256):
                lengths.append(tf.strings.length(records).numpy())
                labels.append(tf.io.parse_example(records, _FEATURES)[_LABEL].numpy())
    except tf.errors.InvalidArgumentError:
        raise TowersError(
            f"{file} has a record that is not a tf.train.Example with one {_IMAGE} and one {_LABEL}."
        ) from None
    except tf.errors.OpError as error:
        reason = error.message.rpartition("}} ")[2].partition(" [Op:")[0]
        raise TowersError(f"Cannot read {file}: {reason}. Write it again, as an uncompressed TFRecord file.") from None
    return np.concatenate(lengths), np.concatenate(labels)


def _class_names(folder: Path) -> tuple[str, ...]:
    """The labels.txt that slim's converters write beside the records: `0:daisy`, or just a name, on each line."""
    file = folder / "labels.txt"
    if not file.is_file():
        return ()
    try:
        lines = [line.strip() for line in file.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    except UnicodeDecodeError:
        raise TowersError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    parts = [line.partition(":") for line in lines]
    if not all(colon and number.strip().isdecimal() for number, colon, _ in parts):
        return tuple(lines)
    names = {int(number): name.strip() for number, _, name in parts}
    return tuple(names.get(number, str(number)) for number in range(max(names, default=-1) + 1))
