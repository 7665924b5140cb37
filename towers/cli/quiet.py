"""Loads TensorFlow without its banners."""

import contextlib
import importlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

from absl import flags


def import_tensorflow(values: flags.FlagValues) -> None:
    """A command calls it once its flags have been checked, since it takes seconds."""
    with contextlib.nullcontext() if values.verbose else _native_stderr_hidden():
        importlib.import_module("tensorflow")
    if not values.verbose:
        warnings.filterwarnings("ignore", module=r"tensorflow\.|tf_keras\.|tf_slim\.")


@contextlib.contextmanager
def _native_stderr_hidden() -> Iterator[None]:
    """TensorFlow's libraries announce oneDNN as they load, before they have read the log level."""
    original = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)
