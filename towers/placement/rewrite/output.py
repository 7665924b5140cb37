"""Writes a changed model: whole or not at all, and never over its input."""

import os
import shutil
import tempfile
from pathlib import Path

from towers.compat.tensorflow.saved_model_files import write_fingerprint
from towers.errors import TowersError
from towers.placement.read.model_file import MAX_BYTES, ModelFile

_FINGERPRINT = "fingerprint.pb"
_GRAPH_FILES = ("saved_model.pb", "saved_model.pbtxt")


def check_output(model: ModelFile, out: str | os.PathLike[str], overwrite: bool) -> Path:
    """The path to write, if writing there loses nothing that the user did not give up."""
    source, target = (model.folder or model.path).resolve(), Path(os.path.realpath(Path(out).expanduser()))
    if source.is_relative_to(target) or target.is_relative_to(source):
        raise TowersError(f"{out} is, holds or is inside the input {source}, which is never changed. Give a new path.")
    if not os.path.lexists(target) or (model.folder and target.is_dir() and not any(target.iterdir())):
        return target
    if not overwrite:
        raise TowersError(f"{out} already exists. Give a new path, or replace it with --overwrite.")
    is_model = any((target / name).is_file() for name in _GRAPH_FILES) if model.folder else target.is_file()
    if not is_model:
        kind = "SavedModel folder" if model.folder else "file"
        raise TowersError(f"{out} is not a {kind}, so --overwrite will not replace it with one. Give a new path.")
    return target


def write_model(model: ModelFile, target: Path) -> None:
    """Writes `model.proto` and, for a SavedModel, copies everything else in its folder."""
    data = model.serialize()
    if len(data) > MAX_BYTES:
        raise TowersError("The new graph is over 2 GiB, which TensorFlow cannot load. Keep its weights in variables.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".towers-", dir=target.parent) as scratch:
            new, old = Path(scratch, "new"), Path(scratch, "old")
            if model.folder:
                _fill_folder(model.folder, new, model.path.name, data)
            else:
                new.write_bytes(data)
            _swap(new, target, old)
    except OSError as error:
        raise TowersError(f"Cannot write {target}: {error.strerror} ({error.filename}).") from None


def companions(folder: Path) -> list[Path]:
    """What a SavedModel holds beside its graph, and is still right once the graph has changed."""
    return [child for child in folder.iterdir() if child.name not in (*_GRAPH_FILES, _FINGERPRINT)]


def _fill_folder(source: Path, new: Path, name: str, data: bytes) -> None:
    new.mkdir()
    pending = companions(source)
    while pending:  # Not copytree, which would hand on a read-only input's permissions.
        path = pending.pop()
        if path.is_dir():
            (new / path.relative_to(source)).mkdir()
            pending += path.iterdir()
        else:
            shutil.copyfile(path, new / path.relative_to(source))
    (new / name).write_bytes(data)
    if (source / _FINGERPRINT).exists() and name == "saved_model.pb":
        write_fingerprint(str(new))


def _swap(new: Path, target: Path, old: Path) -> None:
    if target.is_dir():
        target.rename(old)
    try:
        new.replace(target)
    except BaseException:
        if old.exists():
            old.rename(target)
        raise
