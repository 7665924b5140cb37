"""TFRecord files of images with slim's keys, indexed so that records can be read in any order."""

import dataclasses
import gzip
import os
import shutil
import tempfile
import weakref
import zlib
from pathlib import Path

import numpy as np
import tensorflow as tf

from towers.data.formats.class_names import read_labels
from towers.data.formats.record_files import record_files
from towers.data.table import Table
from towers.errors import TowersError

_IMAGE, _LABEL = "image/encoded", "image/class/label"
_FEATURES = {_IMAGE: tf.io.FixedLenFeature([], tf.string), _LABEL: tf.io.FixedLenFeature([], tf.int64)}
_HEADER_BYTES, _FOOTER_BYTES = 12, 4


def read_tfrecord(path: str) -> Table:
    """`path` is a file, a folder or a pattern. One pass checks every record, and notes its place and label."""
    files, held_out = record_files(path)
    names = read_labels(labels) if (labels := files[0].with_name("labels.txt")).is_file() else ()
    if not held_out:
        return _table(path, files, names)
    return dataclasses.replace(
        _table(f"{path} (its training files)", files, names),
        held_out=_table(f"{path} (its evaluation files)", held_out, names),
    )


class _Shards:
    """Reads any part of any of the files. Gzip allows no seeking, so packed files are unpacked once, to disk."""

    def __init__(self, files: list[Path]) -> None:
        self.packed = [file for file in files if _is_gzip(file)]
        self._starts: dict[Path, int] = {}
        if self.packed:
            self._unpacked = tempfile.TemporaryFile()  # noqa: SIM115 (Having no name, it cannot outlive a killed run.)
            weakref.finalize(self, self._unpacked.close)
        for file in self.packed:
            self._unpack(file)

    def read(self, file: Path, start: int, size: int) -> bytes:
        if file in self._starts:
            return os.pread(self._unpacked.fileno(), size, self._starts[file] + start)
        with file.open("rb", buffering=0) as stream:
            return os.pread(stream.fileno(), size, start)

    def _unpack(self, file: Path) -> None:
        self._starts[file] = self._unpacked.tell()
        try:
            with gzip.open(file) as stream:
                shutil.copyfileobj(stream, self._unpacked)
            self._unpacked.flush()
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise TowersError(f"Cannot read {file} as gzip: {error}. If it is cut short, copy it again.") from None
        except OSError as error:
            raise TowersError(
                f"Cannot unpack {file} into {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with room for all the records, or unpack them yourself."
            ) from None


def _table(origin: str, files: list[Path], class_names: tuple[str, ...]) -> Table:
    shards = _Shards(files)
    lengths, labels = zip(*(_scan(file, "GZIP" if file in shards.packed else "") for file in files), strict=True)
    firsts = np.cumsum([0, *map(len, lengths)])
    if not firsts[-1]:
        raise TowersError(f"{origin} has no records.")
    sizes = np.concatenate(lengths)
    starts = np.concatenate([np.cumsum(n + _HEADER_BYTES + _FOOTER_BYTES) - n - _FOOTER_BYTES for n in lengths])

    def file_of(row: int) -> int:
        return int(np.searchsorted(firsts, row, side="right")) - 1

    def record(row: int) -> bytes:
        return shards.read(files[file_of(row)], starts[row], sizes[row])

    def read(rows: tf.Tensor) -> tf.Tensor:
        records = tf.numpy_function(lambda rows: np.array([record(row) for row in rows], object), [rows], tf.string)
        return tf.io.parse_example(tf.ensure_shape(records, rows.shape), _FEATURES)[_IMAGE]

    def name_row(row: int) -> str:
        return f"{files[file_of(row)]}, record {row - firsts[file_of(row)]}"

    return Table(origin, np.concatenate(labels), read, name_row, encoded=True, class_names=class_names)


def _is_gzip(file: Path) -> bool:
    """TensorFlow gives packed files no suffix. A plain one begins with a length, which can equal gzip's mark."""
    try:
        with file.open("rb") as stream:
            if stream.read(3) != b"\x1f\x8b\x08":
                return False
        with tf.device("/cpu:0"):
            next(iter(tf.data.TFRecordDataset(str(file))))
    except OSError as error:
        raise TowersError(
            f"Cannot read {file}: {error.strerror}. Restore it, or remove it or the link to it."
        ) from None
    except tf.errors.DataLossError:
        return True
    return False


def _scan(file: Path, compression: str) -> tuple[np.ndarray, np.ndarray]:
    lengths, labels = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    try:
        with tf.device("/cpu:0"):
            for records in tf.data.TFRecordDataset(str(file), compression).batch(256):
                lengths.append(tf.strings.length(records).numpy())
                labels.append(tf.io.parse_example(records, _FEATURES)[_LABEL].numpy())
    except tf.errors.InvalidArgumentError:
        raise TowersError(
            f"{file} has a record that is not a tf.train.Example with one {_IMAGE} and one {_LABEL}."
        ) from None
    except tf.errors.OpError as error:
        reason = error.message.rpartition("}} ")[2].partition(" [Op:")[0]
        raise TowersError(
            f"Cannot read {file}: {reason}. Write it again as a TFRecord file, plain or gzipped."
        ) from None
    return np.concatenate(lengths), np.concatenate(labels)
