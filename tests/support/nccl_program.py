"""A worker that trains with `all_reduce="nccl"` on logical CPUs, and prints how far it ends from one device."""

import json
import sys

import keras
import numpy as np

import towers
from towers.cluster import nccl

count = int(sys.argv[1])
everyones = towers.configure_devices(2 * count, kind="cpu")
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


def check(name, entry_point, devices, share=lambda x: x, sizes=(8, 8, 7, 8), **options):
    groups.clear()
    ours, twin = (built(network, lambda: keras.optimizers.SGD(0.1, 0.9), devices[0]) for _ in range(2))
    step = step_through(entry_point, *ours, devices, all_reduce="nccl", batch_norm="sync", **options)
    plain = plain_step(*twin)
    for seed, size in enumerate(sizes):
        batch = normal(size, 4, seed=seed), normal(size, 4, seed=seed + 9)
        plain(*batch)
        step(*map(share, batch))
    error = max(np.abs(one - other).max() for one, other in zip(state_of(*ours), state_of(*twin), strict=True))
    print(json.dumps({"check": name, "error": float(error), "workers": sorted({g.worker_count for g in groups})}))


own, same = everyones[cluster.index % 2 :: 2], everyones[:count]
with cluster.alone():
    check("alone", "function", same, sizes=[8] * (1 + cluster.index))
check("function", "function", own)
check("tower_fn", "tower_fn", own, lambda x: np.array_split(x, cluster.count)[cluster.index])
# Of three workers, the middle one has a third of the batch, as it would if all had the same.
check("own", "function", own, lambda x: np.split(x, [6, 10][: cluster.count - 1])[cluster.index], [12, 12], rows="own")
check("compress", "function", same, compress="float16")
