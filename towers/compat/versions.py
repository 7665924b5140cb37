"""The versions of TensorFlow and Keras that towers supports. Importing this loads neither."""

import contextlib
import dataclasses
import functools
import importlib
import re
import sys
from collections.abc import Iterator

from towers.errors import TowersError


@dataclasses.dataclass(frozen=True)
class Library:
    """Supported from the minor version `oldest` to that of `newest`, the last release that the tests have run on."""

    title: str
    module: str
    oldest: str
    newest: str

    @property
    def installed(self) -> str:
        return str(importlib.import_module(self.module).__version__)

    @property
    def requirement(self) -> str:
        major, minor = _minor(self.newest)
        return f"{self.module.replace('_', '-')}>={self.oldest},<{major}.{minor + 1}"

    @property
    def is_supported(self) -> bool:
        return _minor(self.oldest) <= _minor(self.installed) <= _minor(self.newest)

    def is_at_least(self, version: str) -> bool:
        return _minor(self.installed) >= _minor(version)

    @property
    def remedy(self) -> str:
        if self.is_supported:
            return f'Install the release that towers was tested on: pip install "{self.module}=={self.newest}".'
        return f'Install a version that towers supports: pip install "{self.requirement}".'

    def require(self) -> None:
        """Call it where a feature starts to lean on the library."""
        if not self.is_supported:
            raise TowersError(f"towers does not support {self.title} {self.installed}. {self.remedy}")


TENSORFLOW = Library("TensorFlow", "tensorflow", "2.18", "2.22.1")
KERAS = Library("Keras", "keras", "3.8", "3.16.0")
TF_KERAS = Library("tf-keras", "tf_keras", "2.18", "2.22.0")


@contextlib.contextmanager
def blaming_versions() -> Iterator[None]:
    """Turns a name that is missing from an unsupported library into the error that says what to install."""
    try:
        yield
    except (ImportError, AttributeError):
        for library in (TENSORFLOW, KERAS):
            if library.module in sys.modules:
                library.require()
        raise


@functools.cache
def _minor(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
