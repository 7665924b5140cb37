"""`parallelize`: a Keras model's own `fit`, `evaluate` and `predict`, with their steps on towers."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras

from towers.cluster.joining import current_workers
from towers.compat.keras.trainer import PROBE, has_strategy
from towers.compat.versions import KERAS
from towers.core.pinning import device_list
from towers.devices.configure import default_devices
from towers.errors import TowersError
from towers.keras_fit.steps import LossStep, Setup, first_tensor, predict_function, step_function, unpack
from towers.step.memory import explaining_out_of_memory
from towers.step.modes.interface import mode_of
from towers.step.options import parse_options
from towers.step.tower_fn import tower_fn

_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")


def parallelize(model: Any, devices: Any = None, **options: Any) -> Any:
    """Makes the model's `fit`, `evaluate` and `predict` split each batch over the devices, and returns the model.

    Args:
        model: A Keras 3 model, built or not, compiled or not. Its class and its saved files stay plain Keras.
        devices: One for each tower. By default, those of `configure_devices`.
        **options: Those of `tower_fn`.
    """
    _require_plain(model)
    tower_fn(**options)  # Checks them.
    seed = options.pop("seed", None)
    names = device_list(default_devices() if devices is None else devices, "devices")
    _Hooks(model, Setup([str(name) for name in names], seed, parse_options(options))).install()
    return model


def _require_plain(model: Any) -> None:
    if not isinstance(model, keras.Model):
        raise TowersError(
            f"parallelize takes a Keras 3 model, not a {type(model).__module__}.{type(model).__name__}. "
            "Put any other model's loss under towers.tower_fn."
        )
    if keras.config.backend() != "tensorflow":
        raise TowersError(f"Keras is using {keras.config.backend()}, not TensorFlow. Set KERAS_BACKEND=tensorflow.")
    KERAS.require()
    PROBE.require()
    for name in ("train_step", "test_step", "make_train_function", "make_test_function", "make_predict_function"):
        is_replaced = name.endswith("_step") and name in vars(model)
        if is_replaced or getattr(type(model), name) is not getattr(keras.Model, name):
            raise TowersError(
                f"{type(model).__name__} has its own {name}, which parallelize would have to ignore. "
                "Put its loss under towers.tower_fn, and call loss.step(optimizer, *batch) in a loop."
            )
    if model.run_eagerly:
        raise TowersError("Towers are traced, so run_eagerly=True cannot hold. Debug without parallelize.")
    if has_strategy(model):
        raise TowersError("parallelize takes the place of tf.distribute. Make and fit the model outside its scope.")
    if current_workers():
        raise TowersError("parallelize runs in one process, but this is one of several workers. Use towers.tower_fn.")


class _Hooks:
    """The methods that the model gets. They are set on the object, so that its class stays as Keras saves it."""

    def __init__(self, model: Any, setup: Setup) -> None:
        self._model, self._setup = model, setup
        self._copies_may_be_stale = self._callbacks_may_assign = False

    def install(self) -> None:
        model, kind = self._model, type(self._model)
        makers: dict[str, Callable[[], Any]] = {
            "train_function": self._train_function,
            "test_function": lambda: step_function(model, LossStep(model, self._setup, training=False)),
            "predict_function": lambda: predict_function(model, self._setup),
        }
        for name, make in makers.items():
            setattr(model, name, None)
            setattr(model, f"make_{name}", functools.partial(self._make, name, make))
        if mode_of(self._setup.options, self._setup.devices).has_copies:
            model.fit = functools.wraps(kind.fit.__get__(model))(functools.partial(self._fit))
            model.reset_metrics = self._reset_metrics

    def _make(self, name: str, make: Callable[[], Any], force: bool = False) -> Any:
        if force or getattr(self._model, name) is None:
            _require_plain(self._model)
            setattr(self._model, name, make())
        return getattr(self._model, name)

    def _train_function(self) -> Callable[[Iterator[Any]], Any]:
        model, setup = self._model, self._setup
        step = LossStep(model, setup, training=True)
        run, rows = step_function(model, step), None

        def train(batches: Iterator[Any]) -> Any:
            nonlocal rows
            source = batches
            if rows is None:
                first = list(itertools.islice(batches, model.steps_per_execution))
                if not first:
                    raise StopIteration  # How Keras learns that the data has run out.
                step.prepare(first[0])
                rows, batches = len(first_tensor(unpack(first[0])[0])), iter(first)
            if self._copies_may_be_stale or self._callbacks_may_assign:
                step.function.sync()
                self._copies_may_be_stale = False
            with explaining_out_of_memory(rows, setup.devices, setup.options.micro_batches):
                return run(batches, source)

        return train

    def _reset_metrics(self) -> None:
        """Keras calls it before each epoch and each `train_on_batch`: wherever weights may have been assigned."""
        self._copies_may_be_stale = True
        type(self._model).reset_metrics(self._model)

    def _fit(self, *args: Any, **kwargs: Any) -> Any:
        fit = type(self._model).fit.__get__(self._model)
        given = kwargs.get("callbacks") or inspect.signature(fit).bind(*args, **kwargs).arguments.get("callbacks")
        callbacks = keras.tree.flatten(getattr(given, "callbacks", given) or [])
        self._callbacks_may_assign = any(map(_has_own_batch_hook, callbacks))
        return fit(*args, **kwargs)


def _has_own_batch_hook(callback: Any) -> bool:
    """Keras's own callbacks leave the weights alone between batches. Anyone else's may not."""
    modules = (getattr(getattr(callback, hook, None), "__module__", None) or "" for hook in _BATCH_HOOKS)
    return not all(module.startswith("keras.") for module in modules)
