"""Data that is held in memory: the bundled digits, synthetic data, `.npz` and `idx` files."""

import dataclasses
import gzip
import math
import re
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pydantic

from towers.data.table import Table, table_of_arrays
from towers.errors import TowersError
from towers.settings import Count

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_HELD_OUT = ("_validation", "_valid", "_val", "_eval", "_dev", "_test")


def digits(split: str) -> Table:
    """The UCI handwritten digits (see digits.md). Every fifth image is held out."""
    with np.load(Path(__file__).with_name("digits.npz")) as file:
        images, labels = file["x"], file["y"]
    chosen = (np.arange(len(labels)) % 5 == 0) == (split == "eval")
    table = table_of_arrays("digits", images[chosen, ..., None] / 16, labels[chosen])
    return dataclasses.replace(table, class_names=tuple("0123456789"))


@pydantic.validate_call
def synthetic(split: str, shape: tuple[Count, ...] = (28, 28, 1), num_classes: Count = 10, size: Count = 1024) -> Table:
    """Noise around one fixed pattern per class, so that a model can learn it. Evaluation has a quarter as many."""
    count = size if split == "train" else math.ceil(size / 4)
    labels = np.arange(count) % num_classes
    patterns = np.random.default_rng(0).random((min(size, num_classes), *shape), np.float32)
    inputs = np.random.default_rng(1 + (split == "eval")).random((count, *shape), np.float32)
    table = table_of_arrays("synthetic data", (inputs + patterns[labels]) / 2, labels)
    return dataclasses.replace(table, class_names=tuple(map(str, range(num_classes))))


def read_npz(path: str) -> Table:
    """Either `x` and `y`, or `x_train` and `y_train` with perhaps a pair that is held out, as in Keras's mnist.npz."""
    try:
        with Path(path).open("rb") as stream, np.lib.npyio.NpzFile(stream) as file:
            names = {name.lower(): name for name in sorted(file)}

            def pair(suffix: str) -> Table:
                if not {f"x{suffix}", f"y{suffix}"} <= names.keys():
                    raise TowersError(
                        f"{path} holds {', '.join(file) or 'nothing'}, but needs both x{suffix} and y{suffix}. "
                        f"Save it with np.savez(path, x{suffix}=..., y{suffix}=...)."
                    )
                origin = f"{path} (x{suffix})" if suffix else path
                return table_of_arrays(origin, file[names[f"x{suffix}"]], file[names[f"y{suffix}"]])

            if {"x", "y"} <= names.keys() or "x_train" not in names:
                return pair("")
            held_out = [suffix for suffix in _HELD_OUT if {f"x{suffix}", f"y{suffix}"} & names.keys()]
            return dataclasses.replace(pair("_train"), held_out=pair(held_out[0]) if held_out else None)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise TowersError(
            f"Cannot read {path} as .npz: {error}. Save numbers with np.savez(path, x=..., y=...)."
        ) from None


def read_idx(path: str) -> Table:
    """`path` names the images, such as train-images-idx3-ubyte.gz, beside train-labels-idx1-ubyte.gz."""
    file = Path(path)
    if "images" not in file.name:
        raise TowersError(f"{path} is not named like an idx file of images. Name one such as train-images-idx3-ubyte.")
    name = re.sub(r"idx\d", "idx1", "labels".join(file.name.rsplit("images", 1))).removesuffix(".gz")
    found = [labels for labels in (file.with_name(name), file.with_name(f"{name}.gz")) if labels.is_file()]
    if not found:
        raise TowersError(f"{path} has no labels: there is no {name} or {name}.gz. Put it in the same folder.")
    images = _idx_array(file)
    return table_of_arrays(path, images[..., None] if images.ndim == 3 else images, _idx_array(found[0]))


def _idx_array(path: Path) -> np.ndarray:
    try:
        content = path.read_bytes()
        if content.startswith(b"\x1f\x8b"):  # Browsers unpack these files and leave their names as they were.
            content = gzip.decompress(content)
        if len(content) < 4 or any(content[:2]) or content[2] not in _IDX_TYPES:
            raise ValueError("it has no idx header")
        shape = np.frombuffer(content, ">u4", content[3], 4)
        return np.frombuffer(content, _IDX_TYPES[content[2]], offset=4 + shape.nbytes).reshape(shape)
    except (OSError, ValueError, EOFError, zlib.error) as error:
        raise TowersError(f"Cannot read {path} as an idx file: {error}. If it is cut short, copy it again.") from None
