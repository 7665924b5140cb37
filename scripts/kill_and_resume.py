"""Kills training runs with SIGKILL at random moments, and compares their ends with an uninterrupted run's.

    python scripts/kill_and_resume.py [--runs 20] [--kills 2]

Shuffling, augmentation, dropout, batch norm and weight averaging are on. Every tensor of the last checkpoint must
be equal bit for bit, and every step logged once with the same loss. Exits with status 1 otherwise.
"""

import argparse
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEPS = 300
CONFIG = {
    "model": {"name": "convnet", "args": {"filters": [8], "hidden": [32], "batch_norm": True, "dropout": 0.3}},
    "data": {"name": "digits", "args": {"flip": True, "shift": 1}},
    "devices": {"count": 2, "virtual": True},
    "step": {"xla": False},  # Separate runs could each measure another choice.
    "optimizer": {"schedule": {"name": "cosine", "warmup_steps": 10}},
    "train": {"batch_size": 64, "steps": STEPS, "ema": 0.9, "log_every": 2, "checkpoint_every": 7},
}


def start(folder: Path) -> subprocess.Popen:
    folder.mkdir(exist_ok=True)
    (folder / "job.yaml").write_text(json.dumps({**CONFIG, "output_dir": str(folder)}))
    with (folder / "log").open("a") as log:
        command = [sys.executable, "-m", "towers.train", "--config", folder / "job.yaml"]
        return subprocess.Popen(command, stdout=log, stderr=log)


def expect(process: subprocess.Popen, status: int, folder: Path) -> None:
    if process.wait() != status:
        sys.exit(f"A run exited with {process.returncode}, not {status}:\n{(folder / 'log').read_text()}")


def losses(folder: Path) -> list[tuple[int, float]]:
    file = folder / "metrics.jsonl"
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [(entry["step"], entry["loss"]) for entry in map(json.loads, lines)]


def kill_after(folder: Path, step: int, delay: float) -> int:
    """Returns the last step that was logged."""
    process = start(folder)
    try:
        while process.poll() is None and max(losses(folder), default=[0])[0] < step:
            time.sleep(0.02)
        time.sleep(delay)
    finally:
        process.kill()
    expect(process, -signal.SIGKILL, folder)
    return losses(folder)[-1][0]


def finish(folder: Path) -> tuple[dict[str, bytes], list[tuple[int, float]]]:
    expect(start(folder), 0, folder)
    import numpy as np
    import tensorflow as tf

    reader = tf.train.load_checkpoint(f"{folder}/checkpoints/ckpt-{STEPS}")
    names = reader.get_variable_to_shape_map().keys() - {"towers/state"}
    return {name: np.asarray(reader.get_tensor(name)).tobytes() for name in names}, losses(folder)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--kills", type=int, default=2, help="how often each run is killed")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    chance, equal = random.Random(options.seed), 0
    with tempfile.TemporaryDirectory() as root:
        reference = finish(Path(root, "whole"))
        for run in range(1, options.runs + 1):
            folder, killed = Path(root, str(run)), []
            for step in sorted(chance.sample(range(1, STEPS * 2 // 3), options.kills)):
                killed.append(kill_after(folder, max([step, *(last + 1 for last in killed)]), chance.uniform(0, 0.03)))
            is_equal = finish(folder) == reference
            equal += is_equal
            print(f"run {run}: killed after steps {killed}: {'equal' if is_equal else 'DIFFERENT'}", flush=True)
    print(f"{equal} of {options.runs} runs ended bit for bit equal to the uninterrupted one.")
    return 0 if equal == options.runs else 1


if __name__ == "__main__":
    sys.exit(main())
