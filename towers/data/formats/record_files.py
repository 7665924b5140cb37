"""Which TFRecord files a path names, and which of them are for evaluation."""

import functools
import glob
import logging
import operator
import re
from collections import Counter
from pathlib import Path

from towers.errors import TowersError

_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "eval", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_log = logging.getLogger("towers")


def record_files(path: str) -> tuple[list[Path], list[Path]]:
    """The files to read, and those that a folder holds out. A file or a pattern means all that it names."""
    files = _matches(path)
    splits = _by_split(files)
    if len(splits) == 1 or not splits.keys() & {"validation", "test"}:
        return files, []
    examples = ", ".join(group[0].name for group in splits.values())
    if not Path(path).is_dir():
        _log.warning("%s matches the files of several splits (%s), and they are read as one.", path, examples)
        return files, []
    if "" in splits or "train" not in splits:
        raise TowersError(
            f"{path} holds several splits ({examples}), and their names do not say which to use. "
            "Give data.train and data.eval a pattern each, such as train-* and validation-*."
        )
    return splits["train"], splits.get("validation") or splits["test"]


def _matches(path: str) -> list[Path]:
    if Path(path).is_file():
        return [Path(path)]
    try:
        found = list(Path(path).iterdir() if Path(path).is_dir() else map(Path, glob.glob(path)))  # noqa: PTH207
    except OSError as error:
        raise TowersError(f"Cannot list {path}: {error.strerror}.") from None
    # A broken link stays in the list, so that reading it fails by name.
    files = [
        file for file in found if not file.is_dir() and file.name[0] != "." and file.suffix not in (".txt", ".json")
    ]
    if not files:
        raise TowersError(f"No file matches {path}. Give a TFRecord file, a folder of them, or a pattern with *.")
    return sorted(files)


def _by_split(files: list[Path]) -> dict[str, list[Path]]:
    """Groups by a word of the name, as in flowers_train_00000. A name with no such word, or two, goes under ""."""
    words = [re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", file.name).lower()) for file in files]
    named = [Counter(_SPLITS[word] for word in name if word in _SPLITS) for name in words]
    shared = functools.reduce(operator.and_, named)  # What every name has is the data set's own name.
    splits: dict[str, list[Path]] = {}
    for file, found in zip(files, named, strict=True):
        own = list(found - shared)
        splits.setdefault(own[0] if len(own) == 1 else "", []).append(file)
    return splits
