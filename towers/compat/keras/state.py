"""Keras's process-wide state, set aside while a model is built."""

import contextlib
from collections.abc import Iterator

import keras
from keras.src.backend.common import global_state


@contextlib.contextmanager
def fresh_keras_state(precision: str) -> Iterator[None]:
    """Layers made inside get the names that they would get in a new process, and this dtype policy.

    Checkpoints are keyed by name, so `dense` must not become `dense_3` because other models came first.
    `keras.backend.clear_session` would do that too, but it also drops the caller's graph and settings.
    """
    fresh = {"object_name_uids": None, "dtype_policy": keras.DTypePolicy(precision)}
    before = {name: global_state.get_global_attribute(name) for name in fresh}
    global_state.set_global_attribute("global_seed_generator", None)  # Made again on first use, from the run's seed.
    for name, value in fresh.items():
        global_state.set_global_attribute(name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            global_state.set_global_attribute(name, value)
