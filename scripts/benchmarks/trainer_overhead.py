"""Compares the trainer's rate, with in-memory data and logging, with that of the bare step on one fixed batch.

    python scripts/benchmarks/trainer_overhead.py [--rounds 7] [--steps 500]

The model is an mlp of 784-256-128-10 on 2 towers, with Adam and a global batch of 128. The two take turns in one
process, and the medians are compared. Exits with status 1 if the trainer has less than 90% of the bare rate.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

from towers.training.config.flat import flattened
from towers.training.config.reading import load_config
from towers.training.learner import Learner
from towers.training.loop import Loop
from towers.training.opening import open_job
from towers.training.scoring.evaluation import Evaluator
from towers.training.storage.checkpoints import State
from towers.training.storage.history import History
from towers.training.storage.run_folder import RunFolder


def seconds(work: Callable[[], None]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=500, help="in each round, which ends with a checkpoint")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as output_dir:
        settings = {"model": {"name": "mlp"}, "data": {"name": "synthetic", "args": {"size": 12800}}}
        config = load_config({**settings, "devices": {"count": 2, "virtual": True}, "output_dir": output_dir})
        job = open_job(config)
        learner, evaluator, batch = Learner(job, 1), Evaluator(job), job.data.train.sample().tensors
        learner.prepare(None)
        with RunFolder(config) as folder:
            folder.claim(0, flattened(config), is_finished=False)
            loop = Loop(learner, evaluator, folder, History(folder.path, 0), State(), total_steps=0)
            loop.evaluator = lambda check: None  # A real run scores once in many thousand steps.

            def trainer() -> None:
                loop.total_steps += options.steps
                loop.run()

            def bare() -> None:
                for _ in range(options.steps):
                    result = learner.function.on_share(*batch, share_of=None)
                float(result.loss)

            rounds = [(seconds(bare), seconds(trainer)) for _ in range(options.rounds + 1)][1:]
    bare_ms, trainer_ms = (1000 * statistics.median(times) / options.steps for times in zip(*rounds, strict=True))
    print(f"bare step {bare_ms:.2f} ms, trainer {trainer_ms:.2f} ms: {bare_ms / trainer_ms:.0%} of the bare rate.")
    return 0 if bare_ms / trainer_ms >= 0.9 else 1


if __name__ == "__main__":
    sys.exit(main())
