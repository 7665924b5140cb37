"""Says what a path is, when it was given as a model and is not one."""

import glob
from pathlib import Path
from typing import NoReturn

from towers.errors import TowersError, did_you_mean

_WANTED = "Give a SavedModel folder, a .meta file or a GraphDef."
_EXPORT = "Write it as a SavedModel, with keras.saving.load_model(path).export(folder), and give that folder."


def refuse(path: Path) -> NoReturn:
    """Raises the error that names what `path` is, and what is wanted in its place."""
    describe = _folder if path.is_dir() else _file if path.is_file() else _missing
    raise TowersError(f"{path} {_checkpoint(path) or describe(path)}")


def _checkpoint(path: Path) -> str | None:
    is_part = path.is_file() and path.suffix.startswith((".index", ".data-"))
    prefix = path.with_suffix("") if is_part else path
    if not (is_part or Path(f"{prefix}.index").is_file() or Path(f"{prefix}.meta").is_file()):
        return None
    meta = Path(f"{prefix}.meta")
    advice = f"Its graph is in {meta}: give that." if meta.is_file() else _WANTED
    return f"is a checkpoint {'file' if is_part else 'prefix'}, which holds values and no graph. {advice}"


def _missing(path: Path) -> str:
    if path.exists():
        return f"is not a regular file. {_WANTED}"
    neighbours = (str(path.with_name(child.name)) for child in path.parent.glob("*"))
    return f"does not exist.{did_you_mean(str(path), neighbours)} {_WANTED}"


def _folder(path: Path) -> str:
    for pattern in ("*/saved_model.pb*", "*/*/saved_model.pb*", "*.meta", "*.pb", "*.pbtxt"):
        if found := sorted(glob.glob(pattern, root_dir=path)):  # noqa: PTH207 (Path.glob lists hidden files too.)
            model = path / found[-1]
            return f"is a folder with no saved_model.pb. Did you mean {model.parent if '/' in pattern else model}?"
    if (path / "checkpoint").exists() or any(path.glob("*.index")):
        return f"is a folder of checkpoints, which hold values and no graph. {_WANTED}"
    return f"is a folder with no saved_model.pb, and no numbered version that has one. {_WANTED}"


def _file(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        return f"is empty. {_WANTED}"
    if path.suffix == ".keras" or start.startswith(b"\x89HDF"):
        return f"is a Keras file, which holds layers and weights but no graph and no devices. {_EXPORT}"
    if start.startswith((b"PK\x03\x04", b"\x1f\x8b")):
        return f"is a compressed archive. Unpack it first. {_WANTED}"
    if start.startswith(b"model_checkpoint_path"):
        return f"is a list of checkpoints, which hold values and no graph. {_WANTED}"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model itself. Fetch the model with `git lfs pull`."
    if start.startswith((b"\xff\xfe", b"\xfe\xff")):
        return "is UTF-16 text. Save it as UTF-8."
    if start[4:8] == b"TFL3":
        return f"is a TensorFlow Lite model, which stores no devices. {_WANTED}"
    if "tfevents" in path.name:
        return f"is a TensorBoard events file, which only `towers inspect` reads. {_WANTED}"
    return f"holds no graph: it is truncated, damaged, or another kind of file. {_WANTED}"
