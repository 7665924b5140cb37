"""What a tower's function can know about its tower."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator

import tensorflow as tf

from towers.errors import TowersError


@dataclasses.dataclass(frozen=True, eq=False)
class TowerContext:
    """The tower that is being built. All fields but `count` are int32 scalars."""

    count: int
    index: tf.Tensor
    size: tf.Tensor
    offset: tf.Tensor
    batch_size: tf.Tensor

    def all_sum(self, x: tf.Tensor) -> tf.Tensor:
        """The sum of `x` over all towers. Differentiable."""
        raise _needs_tower_fn("all_sum")

    def all_gather(self, x: tf.Tensor) -> tf.Tensor:
        """Every tower's `x`, concatenated on axis 0 in the batch's order. Differentiable."""
        raise _needs_tower_fn("all_gather")


_current: contextvars.ContextVar[TowerContext | None] = contextvars.ContextVar("tower", default=None)


def current_tower() -> TowerContext:
    """The tower that the calling code runs in."""
    tower = _current.get()
    if tower is None:
        raise TowersError("There is no current tower here. Call current_tower() under tower_fn or build_towers.")
    return tower


@contextlib.contextmanager
def inside(tower: TowerContext) -> Iterator[None]:
    """Makes `tower` the current one."""
    if _current.get() is not None:
        raise TowersError("Towers cannot be built inside a tower. Call the undecorated function here instead.")
    token = _current.set(tower)
    try:
        yield
    finally:
        _current.reset(token)


def _needs_tower_fn(name: str) -> TowersError:
    return TowersError(
        f"{name} does not work under build_towers, which finishes each tower before it starts the next. "
        "Decorate the function with towers.tower_fn."
    )
