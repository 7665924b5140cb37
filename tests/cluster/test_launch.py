"""The launcher, with small programs that need no TensorFlow."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pynvml
import pytest

from towers import cli
from towers.cluster.launch import share_gpus

PREAMBLE = """
import json, os, pathlib, signal, subprocess, sys, time
signal.alarm(100)
config = json.loads(os.environ["TF_CONFIG"])
index = config["task"]["index"]
"""


def program(text):
    return ["--", sys.executable, "-S", "-c", PREAMBLE + text]


def ends(pid):
    def is_running():
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
        except (FileNotFoundError, ProcessLookupError):
            return False

    deadline = time.monotonic() + 20
    while is_running() and time.monotonic() < deadline:
        time.sleep(0.02)
    return not is_running()


def test_each_task_gets_its_config_its_gpus_and_a_prefix(monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    text = 'print(json.dumps([config, os.environ["CUDA_VISIBLE_DEVICES"]])); sys.stderr.buffer.write(b"\\xff end")'
    assert cli.main(["launch", "--workers", "2", "--ps", "1", *program(text)]) == 0
    output = capsys.readouterr()
    seen = {prefix: json.loads(rest) for prefix, rest in (line.split("] ", 1) for line in output.out.splitlines())}
    assert {prefix: gpus for prefix, (_, gpus) in seen.items()} == {
        "[worker 0": "4,5",
        "[worker 1": "6,7",
        "[ps 0": "",
    }
    config = seen["[worker 1"][0]
    assert config["task"] == {"type": "worker", "index": 1}
    assert len({*config["cluster"]["worker"], *config["cluster"]["ps"]}) == 3
    assert "[ps 0] \ufffd end\n" in output.err


@pytest.mark.parametrize(("listed", "share"), [("0,-1,1", "0"), ("2, 0,none,1", "2,0"), ("-1,0", "-1,0")])
def test_the_list_of_gpus_ends_where_cudas_does(monkeypatch, capsys, listed, share):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert cli.main(["launch", "--workers=1", *program('print(os.environ["CUDA_VISIBLE_DEVICES"])')]) == 0
    assert capsys.readouterr().out == f"[worker 0] {share}\n"


def test_gpus_are_shared_out_although_nvml_fails(monkeypatch, capsys):
    def fail():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(pynvml, "nvmlInit", fail)
    monkeypatch.setattr("towers.devices.inventory._cuda_uuids", lambda: (["a", "b"], None))
    assert cli.main(["launch", "--workers=2", *program('print(os.environ["CUDA_VISIBLE_DEVICES"])')]) == 0
    assert sorted(capsys.readouterr().out.splitlines()) == ["[worker 0] 0", "[worker 1] 1"]


def test_gpus_are_shared_equally():
    assert share_gpus(list("01234"), 2) == ["0,1", "2,3"]
    assert share_gpus(list("01"), 3) == ["0", "1", "0"]
    assert share_gpus([], 2) == []


@pytest.mark.parametrize(
    ("codes", "restarts", "status", "attempts"),
    [([1, 3, 0], 5, 0, 3), ([1, 3, 0], 1, 3, 2), ([2, 0], 5, 2, 1), ([75, 0], 5, 75, 1)],
)
def test_only_a_failed_job_is_restarted(tmp_path, monkeypatch, capsys, codes, restarts, status, attempts):
    monkeypatch.chdir(tmp_path)
    text = f"""
print("noise")
if index:
    tried = len(os.listdir())
    pathlib.Path(str(tried)).touch()
    sys.exit({codes}[tried])
"""
    assert cli.main(["launch", "--workers=2", f"--restarts={restarts}", "--json", *program(text)]) == status
    assert json.loads(capsys.readouterr().out) == {"status": status, "attempts": attempts}


def test_a_frozen_task_and_its_children_are_not_left_behind(monkeypatch, capsys):
    monkeypatch.setattr("towers.cluster.launch.GRACE_S", 2)
    text = """
print(os.getpid(), subprocess.Popen(["sleep", "100"]).pid)
os.kill(os.getpid(), signal.SIGSTOP if index else signal.SIGKILL)
"""
    assert cli.main(["launch", "--workers=2", *program(text)]) == 1
    output = capsys.readouterr()
    assert "was killed by signal 9" in output.err and "has not stopped" in output.err
    pids = [pid for line in output.out.splitlines() for pid in line.split()[2:]]
    assert len(pids) == 4 and all(map(ends, pids))


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 75), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_signal_reaches_every_task(number, status):
    text = (
        'signal.signal(signal.SIGTERM, lambda *_: (print("saved"), sys.exit(75))); print(os.getpid()); time.sleep(99)'
    )
    command = [sys.executable, "-m", "towers", "launch", "--workers=2", "--restarts=3", *program(text)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
        pids = [launcher.stdout.readline().split()[-1] for _ in range(2)]
        launcher.send_signal(number)
        assert launcher.communicate(timeout=60)[0].count("saved") == (2 if status == 75 else 0)
    assert launcher.returncode == status and all(map(ends, pids))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--", "true"], "--workers is missing"),
        (["--workers=0", "--", "true"], "--workers"),
        (["--workers=2"], "needs COMMAND"),
        (["--workers=2", "--", "./no-such-program"], "Cannot run './no-such-program'"),
    ],
)
def test_bad_input_gets_one_line(capsys, words, message):
    assert cli.main(["launch", *words]) == 2
    assert message in capsys.readouterr().err
