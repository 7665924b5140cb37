"""`eval_fraction`: a seeded split of one table into training and evaluation examples."""

import numpy as np
import tensorflow as tf

from towers.data.splits import epoch_seed
from towers.data.table import Table
from towers.errors import TowersError


def hold_out(table: Table, fraction: float, seed: int, classifies: bool | None) -> tuple[Table, Table]:
    """Each class gives its share, to within one example, and keeps at least one for training. Both keep the order."""
    wanted, classes = round(fraction * len(table)), _classes(table, classifies)
    sizes = np.bincount(classes)
    if not 0 < wanted <= len(table) - len(sizes):
        raise TowersError(
            f"data.eval_fraction is {fraction}, which holds out {wanted} of the {len(table)} examples in "
            f"{table.origin}. "
            + ("Raise it" if not wanted else "Training needs an example of each class, so lower it")
            + ", or add examples."
        )
    # TensorFlow's stateless draws are the same in every version, which NumPy does not promise of its own.
    with tf.device("/cpu:0"):
        draws = tf.random.stateless_uniform([len(table)], epoch_seed(seed, 0, 2), 0, 2**62, tf.int64).numpy()
    order, starts = np.lexsort((draws, classes)), np.cumsum(sizes) - sizes
    quotas = _quotas(sizes, wanted, draws[: len(sizes)])
    is_held = np.zeros(len(table), bool)
    is_held[order] = np.arange(len(table)) < np.repeat(starts + quotas, sizes)
    return (
        table.subset(table.origin, np.flatnonzero(~is_held)),
        table.subset(f"the held-out part of {table.origin}", np.flatnonzero(is_held)),
    )


def _classes(table: Table, classifies: bool | None) -> np.ndarray:
    """Each example's class, counted from 0. Examples that have no classes are all in one."""
    labels, one = table.labels.reshape(len(table), -1), np.zeros(len(table), np.int64)
    if table.label_lengths is not None or (classifies is False and not table.class_names):
        return one
    if labels.shape[1] > 1 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)[:, None]
    if labels.shape[1] != 1 or (labels != np.floor(labels)).any():
        return one
    found, classes = np.unique(labels[:, 0], return_inverse=True)
    return classes if classifies or table.class_names or 2 * len(found) <= len(table) else one


def _quotas(sizes: np.ndarray, wanted: int, draws: np.ndarray) -> np.ndarray:
    """By the largest remainder, with `draws` for the ties. What a class cannot spare comes from the others."""
    shares = sizes * wanted / sizes.sum()
    quotas = np.floor(shares).astype(np.int64)
    can_spare = np.arange(len(sizes))
    while missing := wanted - quotas.sum():
        can_spare = can_spare[quotas[can_spare] < sizes[can_spare] - 1]
        furthest = np.lexsort((draws[can_spare], quotas[can_spare] - shares[can_spare]))
        quotas[can_spare[furthest[:missing]]] += 1
    return quotas
