"""The PyTorch contender: DistributedDataParallel with a process for each tower, on NCCL or gloo."""

import os
import tempfile
import time

import torch
from benchmarks.timers import Timers
from torch import distributed, nn


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.LayerNorm(64), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))

    def forward(self, x):
        return x + super().forward(x)


def _stage(before, after):
    return nn.Conv2d(before, after, 3), nn.ReLU(), nn.MaxPool2d(2)


def _head(width):
    return nn.Linear(width, 128), nn.ReLU(), nn.Linear(128, 10)


# The layers of towers/check/models.py, with the shape of an example.
MODELS = {
    "mlp": (lambda: [nn.Linear(784, 256), nn.ReLU(), *_head(256)], (784,)),
    "deep": (lambda: [nn.Linear(64, 64), *(Block() for _ in range(24)), nn.Linear(64, 10)], (64,)),
    "cnn": (lambda: [*_stage(1, 32), *_stage(32, 64), nn.Flatten(), *_head(1600)], (1, 28, 28)),
}


def _rank(rank, name, count, batch_size, store):
    """Rank 0 returns its timer. The other ranks never return: they make as many steps as rank 0 broadcasts."""
    on_gpus = torch.cuda.device_count() >= count
    device = torch.device("cuda", rank) if on_gpus else torch.device("cpu")
    torch.set_num_threads(max(1, os.cpu_count() // count))
    distributed.init_process_group("nccl" if on_gpus else "gloo", f"file://{store}", rank=rank, world_size=count)
    layers, shape = MODELS[name]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers()).to(device), gradient_as_bucket_view=True)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    x, y = torch.randn(batch_size // count, *shape).to(device), torch.randint(10, (batch_size // count,)).to(device)

    def run(steps):
        steps = torch.tensor(steps, device=device)
        distributed.broadcast(steps, 0)
        started = time.perf_counter()
        for _ in range(int(steps)):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
        loss.item()
        return (time.perf_counter() - started) / int(steps)

    while rank:
        run(0)
    return run


def make(contender, name, count, batch_size):
    if name not in MODELS:
        raise NotImplementedError(f"there is no PyTorch version of {name}")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    arguments = name, count, batch_size, f"{tempfile.mkdtemp()}/store"
    for rank in range(1, count):
        torch.multiprocessing.get_context("spawn").Process(target=_rank, args=(rank, *arguments), daemon=True).start()
    return Timers(_rank(0, *arguments))
