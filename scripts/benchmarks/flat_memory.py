"""Checks that the trainer's memory grows neither with the steps made nor with the size of an image folder.

    python scripts/benchmarks/flat_memory.py [--steps 60000] [--images 2000]

Reads the resident size from /proc, so it needs Linux. Exits with status 1 if either grows by more than 5%.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tensorflow as tf

LIMIT = 1.05


def resident_mb(folder: Path, data: dict, **train: int) -> list[float]:
    """Samples of a run's memory, from its first evaluation (when all is traced) to its last but one."""
    config = {
        "model": {"name": "mlp", "args": {"hidden": [32], "dropout": 0.1}},
        "data": data,
        "devices": {"count": 2, "virtual": True},
        "train": {"batch_size": 64, "eval_every": train["steps"] // 10, **train},
        "output_dir": str(folder),
    }
    folder.mkdir()
    (folder / "job.yaml").write_text(json.dumps(config))
    samples, metrics = [], folder / "metrics.jsonl"
    with subprocess.Popen([sys.executable, "-m", "towers.train", "--config", folder / "job.yaml"]) as process:
        while process.poll() is None:
            if metrics.exists() and 1 <= metrics.read_text().count('"eval"') < 10:
                samples.append(int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]) * 4096 / 1e6)
            time.sleep(0.2)
    if process.returncode or len(samples) < 4:
        sys.exit("The run failed, or was too short to measure.")
    return samples


def image_folder(root: Path, count: int) -> str:
    noise = np.random.default_rng(0).integers(0, 255, (16, 128, 128, 3), np.uint8)
    files = [tf.io.encode_jpeg(image).numpy() for image in noise]
    for number in range(count):
        (root / str(number % 4)).mkdir(parents=True, exist_ok=True)
        (root / str(number % 4) / f"{number}.jpg").write_bytes(files[number % len(files)])
    return str(root)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=60_000)
    parser.add_argument("--images", type=int, default=2000, help="in the smaller folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        samples = resident_mb(root / "long", {"name": "digits", "args": {"shift": 1}}, steps=options.steps)
        early, late = (
            statistics.median(quarter) for quarter in (samples[: len(samples) // 4], samples[-len(samples) // 4 :])
        )
        data = {"format": "image_folder", "eval": image_folder(root / "eval", 64), "image_size": 64}
        small, large = (
            max(
                resident_mb(
                    root / f"run-{count}",
                    {**data, "train": image_folder(root / f"images-{count}", count)},
                    steps=options.images * 10 // 64,
                    log_every=10,
                )
            )
            for count in (options.images, options.images * 10)
        )
    print(f"{options.steps:,} steps: {early:.0f} MB in the first quarter, {late:.0f} MB in the last.")
    print(
        f"Image folder: at most {small:.0f} MB with {options.images:,} images, {large:.0f} MB with ten times as many."
    )
    return 0 if late <= early * LIMIT and large <= small * LIMIT else 1


if __name__ == "__main__":
    sys.exit(main())
