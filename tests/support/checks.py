"""Spares `towers check` its child processes, each of which takes seconds to load TensorFlow."""

import pkgutil
from unittest import mock

from towers.check.child import Child


def in_this_process():
    return mock.patch.object(Child, "call", lambda _, target, **arguments: pkgutil.resolve_name(target)(**arguments))
