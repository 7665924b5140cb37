"""A worker that trains with `all_reduce="nccl"` on logical CPUs, and prints how far it ends from one device."""

import json
import sys

import keras
import numpy as np

import towers
from towers.cluster import nccl

devices = towers.configure_devices(int(sys.argv[1]), kind="cpu")
cluster = towers.join_cluster(timeout_s=120)

from tests.support.entry_points import built, plain_step, state_of, step_through  # noqa: E402
from tests.support.twins import normal  # noqa: E402

groups, all_reduce = [], nccl.NcclGroup.all_reduce
nccl.require_nccl = lambda devices: None
nccl.NcclGroup.all_reduce = lambda group, *given: groups.append(group) or all_reduce(group, *given)


def network():
    return keras.Sequential(
        [keras.Input((4,)), keras.layers.Dense(8), keras.layers.BatchNormalization(), keras.layers.Dense(4)]
    )


for entry_point in ("function", "tower_fn"):
    groups.clear()
    ours, twin = (built(network, lambda: keras.optimizers.SGD(0.1, 0.9), devices[0]) for _ in range(2))
    step, plain = step_through(entry_point, *ours, devices, all_reduce="nccl", batch_norm="sync"), plain_step(*twin)
    for seed, size in enumerate([8, 8, 7, 8]):
        batch = normal(size, 4, seed=seed), normal(size, 4, seed=seed + 9)
        plain(*batch)
        step(*(np.array_split(x, cluster.count)[cluster.index] if entry_point == "tower_fn" else x for x in batch))
    error = max(np.abs(one - other).max() for one, other in zip(state_of(*ours), state_of(*twin), strict=True))
    print(json.dumps({"check": entry_point, "error": float(error), "workers": sorted({g.workers for g in groups})}))
