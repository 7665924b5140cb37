"""Synchronous workers: each runs the same program on its own share of every batch."""

import dataclasses
import json
import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from towers.cluster.barrier import NUMBERS, Activity, digest, disagreement
from towers.cluster.collectives import HOST, Ring
from towers.cluster.layout import ClusterLayout
from towers.cluster.pings import wait_for
from towers.cluster.ports import restricted
from towers.cluster.watchdog import Watchdog
from towers.compat.keras.variables import backend_variable, name_of
from towers.compat.tensorflow import servers
from towers.compat.tensorflow.variables import hidden_variable
from towers.errors import TowersError

_LANES, _ROUNDING = 10, 1e-4
_VARIABLES_AT_ONCE, _WORDS_AT_ONCE = 32, 1 << 24


@dataclasses.dataclass(frozen=True, eq=False)
class Workers:
    """What the workers do together outside a step. All must call the same methods in the same order."""

    layout: ClusterLayout
    watch: Watchdog
    ring: Ring
    _shared: weakref.WeakValueDictionary[int, Any] = dataclasses.field(default_factory=weakref.WeakValueDictionary)

    @classmethod
    def start(cls, layout: ClusterLayout, timeout: float, wants_to_stop: Callable[[], bool]) -> "Workers":
        own, count = layout.own, len(layout.tasks)
        with restricted(own, layout.interface):
            servers.serve(layout.jobs, own.job, own.index, layout.tasks[0].device)
        wait_for(layout.peers, timeout, wants_to_stop)
        watch = Watchdog(layout, timeout, servers.abort_collectives)
        lanes = [hidden_variable(lambda: tf.constant(0.0), "lane", HOST) for _ in range(_LANES)]
        ring = Ring(count, lanes, range(count))
        with watch.waiting():
            order = ring.stack("ranks", tf.constant([layout.tasks.index(own)])).numpy()[:, 0]
        return cls(layout, watch, dataclasses.replace(ring, ranks=np.argsort(order).tolist()))

    @property
    def index(self) -> int:
        return self.layout.tasks.index(self.layout.own)

    @property
    def count(self) -> int:
        return self.ring.count

    def barrier(self, answer: tf.Tensor) -> tf.Tensor:
        """Waits for all workers, and returns each one's `answer` (its activity and numbers) as a row of a matrix."""
        return self.ring.stack("barrier", answer)

    def poll(self, *numbers: int, doing: Activity = Activity.OTHER) -> np.ndarray:
        """A barrier that returns each worker's `numbers` as a row. Raises if another is `doing` something else."""
        answer = np.array([doing, *numbers, *[0] * (NUMBERS - len(numbers))], np.int32)
        with tf.init_scope(), tf.device(HOST), self.watch.waiting():
            answers = self.barrier(tf.constant(answer)).numpy()
        if found := disagreement(answers, self.layout.tasks):
            raise TowersError(found)
        return answers[:, 1 : 1 + len(numbers)]

    def gather(self, value: Any) -> list[Any]:
        """An all-gather of any value that JSON can hold."""
        text = json.dumps(value).encode()
        words = int(self.poll(len(text)).max()) // 4 + 1
        with tf.init_scope(), self.watch.waiting():
            rows = self.ring.stack("json", tf.constant(np.frombuffer(text.ljust(4 * words), np.int32))).numpy()
        return [json.loads(row.tobytes()) for row in rows]

    def require_same(self, facts: Mapping[str, Any], advice: str) -> None:
        """Raises, on every worker, at the first fact in which one differs from the chief."""
        chiefs, *others = self.gather(facts)
        for task, theirs in zip(self.layout.tasks[1:], others, strict=True):
            for key in (key for key in chiefs | theirs if chiefs.get(key) != theirs.get(key)):
                raise TowersError(
                    f"The workers do not agree on {key}: the chief has {chiefs.get(key)}, but {task} has "
                    f"{theirs.get(key)}. {advice}"
                )

    def require_a_batch(self, has_one: bool) -> None:
        if not (answers := self.poll(has_one, doing=Activity.READING)[:, 0]).all():
            raise TowersError(
                f"{self.layout.tasks[answers.argmin()]} has no batch at all, so the shapes of its inputs are unknown. "
                "Give it one batch, which may have 0 examples."
            )

    def start_from_chief(self, variables: Iterable[Any]) -> None:
        """Broadcasts the chief's value of each variable that has not been broadcast before."""
        if new := [item for item in map(backend_variable, variables) if id(item) not in self._shared]:
            self.copy_from_chief(new)

    def unlike(self, variables: Iterable[Any], doing: Activity) -> list[Any]:
        """The variables whose bits are not the same on all workers. String variables are left out."""
        numeric = [item for item in variables if backend_variable(item).dtype != tf.string]
        checksums = [zlib.crc32(np.asarray(item.numpy()).tobytes()) for item in numeric]
        if len(set(self.poll(digest(checksums), doing=doing)[:, 0])) == 1:
            return []
        self._require_same_shapes(numeric)
        everyones = zip(*self.gather(checksums), strict=True)
        return [item for item, found in zip(numeric, everyones, strict=True) if len(set(found)) > 1]

    def require_no_drift(self, variables: Iterable[Any], doing: Activity) -> bool:
        """Raises if a variable differs from the chief's by more than rounding. Returns whether any differed at all.

        Kernels that add in no fixed order may differ in the last bits. Such variables get the chief's value.
        """
        unlike = self.unlike(variables, doing)
        for variable in unlike:
            (chiefs,) = self._broadcast([own := np.asarray(variable.numpy())])
            gap, size = (
                np.linalg.norm(each) for each in (own.astype(float) - chiefs.astype(float), chiefs.astype(float))
            )
            if (are_far := self.poll(own.tobytes() != chiefs.tobytes() and not gap <= _ROUNDING * size)[:, 0]).any():
                raise TowersError(
                    f"'{name_of(variable)}' on {self.layout.tasks[are_far.argmax()]} has drifted from the chief's. "
                    "Look for an assignment, a callback or Python code in the step that is not the same on all workers."
                )
            variable.assign(chiefs)
        return bool(unlike)

    def _require_same_shapes(self, variables: Iterable[Any]) -> None:
        owns = enumerate(map(backend_variable, variables))
        outline = {f"variable {number}": f"{item.dtype.name} {item.shape}" for number, item in owns}
        self.require_same(outline, "Build the same model and optimizer on every worker.")

    def copy_from_chief(self, variables: Iterable[Any]) -> None:
        """Broadcasts the chief's values. String variables are left as they are."""
        unique = {id(variable): variable for variable in map(backend_variable, variables)}
        numeric = [variable for variable in unique.values() if variable.dtype != tf.string]
        self._require_same_shapes(numeric)
        with tf.init_scope():
            for start in range(0, len(numeric), _VARIABLES_AT_ONCE):
                self._copy(numeric[start : start + _VARIABLES_AT_ONCE])
        self._shared.update(unique)

    def _copy(self, variables: list[tf.Variable]) -> None:
        values = self._broadcast([np.asarray(variable.numpy()) for variable in variables])
        for variable, value in () if self.layout.is_chief else zip(variables, values, strict=True):
            variable.assign(value)

    def _broadcast(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        """A broadcast, as an all-reduce of the chief's bit patterns and the others' zeros: exact for every dtype."""
        ends = np.cumsum([array.nbytes for array in arrays])
        words = np.zeros(ends[-1] // 8 + 1, np.int64)
        views = np.split(words.view(np.uint8), ends)
        for array, view in zip(arrays, views, strict=False) if self.layout.is_chief else ():
            view[:] = array.reshape(-1).view(np.uint8)
        with tf.device(HOST), self.watch.waiting():
            for chunk in np.split(words, range(_WORDS_AT_ONCE, len(words), _WORDS_AT_ONCE)):
                chunk[:] = self.ring.all_reduce("weights", tf.constant(chunk))
        return [view.view(array.dtype).reshape(array.shape) for array, view in zip(arrays, views, strict=False)]
