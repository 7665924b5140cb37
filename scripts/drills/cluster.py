"""The cluster checks that take too long for the tests, with real processes on loopback. About ten CPU-minutes.

python scripts/drills/cluster.py [DRILL...]
"""

import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.support.clusters import PROGRAM, Tasks, checks, training
from tests.support.runs import config, tensors

TIMEOUT_S = 30


def require_checks(logs):
    for log in logs:
        failed = [entry["error"] for name, entry in checks(log).items() if entry["error"] and name != "lost"]
        assert len(checks(log)) >= 8 and not failed, failed or log


def three_workers(folder):
    with Tasks([*PROGRAM, "kill"], folder, workers=3) as tasks:
        assert tasks.statuses() == [1, 1, -signal.SIGKILL], tasks.logs
    require_checks(tasks.logs)
    return require_lost_task_named(tasks.logs[:2], f"/job:worker/task:2 at {tasks.addresses[2]} has ended")


def parameter_servers(folder):
    with Tasks([*PROGRAM, "none"], folder, workers=2, ps=2) as tasks:
        assert tasks.statuses() == [0] * 4, tasks.logs
    require_checks(tasks.logs[:1])
    return "equal to one device"


def frozen_worker(folder):
    with Tasks([*PROGRAM, "freeze", "--only-fail"], folder, workers=3) as tasks:
        assert tasks.statuses(slice(2)) == [1, 1], tasks.logs
    return require_lost_task_named(tasks.logs[:2], f"/job:worker/task:2 at {tasks.addresses[2]} has stopped answering")


def stuck_worker(folder):
    with Tasks([*PROGRAM, "stall", "--only-fail"], folder, workers=2) as tasks:
        assert tasks.statuses(slice(1)) == [1], tasks.logs
    return require_lost_task_named(tasks.logs[:1], f"Gave up waiting for /job:worker/task:1 at {tasks.addresses[1]}")


def require_lost_task_named(logs, message):
    reports = [checks(log)["lost"] for log in logs]
    assert all(report["error"].startswith(message) and report["seconds"] < TIMEOUT_S for report in reports), reports
    return f"named after {max(report['seconds'] for report in reports):.1f} s"


def training_job(folder, name, towers):
    """A command that trains a model with dropout and batch norm, and `reached(step)`, a condition to wait for."""
    (folder / "model.py").write_text(
        "import keras\nfrom keras import layers as k\n\ndef build():\n"
        "    hidden = [k.Dense(8, use_bias=False), k.BatchNormalization(), k.Dropout(0.2)]\n"
        "    return keras.Sequential([keras.Input((4, 4, 1)), k.Flatten(), *hidden, k.Dense(3)])\n"
    )
    train = {"steps": 200, "batch_size": 24, "checkpoint_every": 10, "timeout_s": TIMEOUT_S}
    model, optimizer = {"factory": "model.py:build"}, {"name": "sgd", "learning_rate": 0.01}
    settings = config(folder / name, train=train, model=model, optimizer=optimizer, devices={"count": towers})
    log = folder / name / "metrics.jsonl"
    return training(settings, folder), lambda step: lambda: log.exists() and log.read_text().count("\n") >= step


def finish(command, folder, **layout):
    with Tasks(command, folder, **layout) as tasks:
        assert not any(tasks.statuses()), tasks.logs


def restarts(folder):
    """Six towers in all, so that dropout and local batch norm see the same shards under each layout."""
    finish(training_job(folder, "uninterrupted", 3)[0], folder, workers=2)
    command, reached = training_job(folder, "killed", 3)
    with Tasks(command, folder, workers=2) as tasks:
        tasks.wait_until(reached(25))
        tasks.processes[0].kill()
        assert tasks.statuses() == [-signal.SIGKILL, 1], tasks.logs
    shutil.copytree(folder / "killed", folder / "copy")
    finish(command, folder, workers=2)
    finish(training_job(folder, "copy", 2)[0], folder, workers=3)
    expected, same, other = (tensors(folder / name) for name in ("uninterrupted", "killed", "copy"))
    for name in expected:
        np.testing.assert_array_equal(same[name], expected[name], err_msg=name)
        np.testing.assert_allclose(other[name], expected[name], rtol=1e-4, atol=1e-5, err_msg=name)
    return "bit for bit on 2 workers again, and to rounding on 3"


def stopped_and_frozen_server(folder):
    command, reached = training_job(folder, "run", 1)
    with Tasks(command, folder, workers=1, ps=1) as tasks:
        tasks.wait_until(reached(5))
        tasks.processes[1].terminate()
        assert tasks.statuses() == [75, 75], tasks.logs
    with Tasks(command, folder, workers=1, ps=1) as tasks:
        tasks.wait_until(reached(int(tensors(folder / "run")["global_step"]) + 5))
        tasks.processes[1].send_signal(signal.SIGSTOP)
        started = time.monotonic()
        assert tasks.statuses(slice(1)) == [1], tasks.logs
    seconds = time.monotonic() - started
    assert f"{tasks.addresses[1]} has stopped answering" in tasks.logs[0] and seconds < TIMEOUT_S, tasks.logs
    return f"named after {seconds:.1f} s"


def mismatched_configs(folder):
    differ = """case $TF_CONFIG in *'"index": 1'*) exec "$@" --set train.seed=5;; *) exec "$@";; esac"""
    with Tasks(["sh", "-c", differ, "sh", *training_job(folder, "run", 1)[0]], folder, workers=2) as tasks:
        assert tasks.statuses() == [2, 2], tasks.logs
    assert all("do not agree on train.seed: the chief has 0" in log for log in tasks.logs), tasks.logs
    assert not (folder / "run").exists()
    return "refused by both"


DRILLS = [
    three_workers,
    parameter_servers,
    frozen_worker,
    stuck_worker,
    restarts,
    stopped_and_frozen_server,
    mismatched_configs,
]

if __name__ == "__main__":
    for drill in (drill for drill in DRILLS if drill.__name__ in sys.argv or not sys.argv[1:]):
        with tempfile.TemporaryDirectory() as temporary:
            print(f"{drill.__name__}: {drill(Path(temporary))}", flush=True)
