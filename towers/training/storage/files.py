"""The version of what a run stores, and writes that survive a kill or a full disk."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from towers.errors import RunFailedError, TowersError

FORMAT = 1


def require_format(path: Path, found: Any) -> None:
    if found != FORMAT:
        raise TowersError(f"{path} has the format {found}, but this towers reads only format {FORMAT}. Upgrade towers.")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunFailedError(
            f"Cannot write {path}: {error.strerror}. Put that right, and run the command again."
        ) from None


def write_text(path: Path, text: str) -> None:
    """The file has its old content or its new one, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        partial.write_text(text, encoding="utf-8")
        flush(partial)
        partial.replace(path)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
