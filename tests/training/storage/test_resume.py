import json
import os
import re
import resource
import runpy
import shutil
import signal

import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.support.docs import ROOT
from tests.support.runs import command, config, files, logged, tensors
from towers.errors import RunFailedError
from towers.training.config.reading import load_config
from towers.training.storage import checkpoints
from towers.training.storage.history import History
from towers.training.storage.run_folder import RunFolder


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    towers.run(config(folder))
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def losses(folder):
    return [(entry["step"], entry["loss"]) for entry in logged(folder)]


@pytest.mark.slow
def test_a_killed_run_ends_bit_for_bit_the_same():
    assert runpy.run_path(ROOT / "scripts/drills/kill_and_resume.py")["main"](["--runs", "1", "--kills", "1"]) == 0


@pytest.mark.slow
def test_a_killed_run_stops_at_the_same_step_with_the_same_best(capsys):
    assert runpy.run_path(ROOT / "scripts/drills/kill_and_resume.py")["main"](["--runs", "2", "--monitor"]) == 0
    printed = capsys.readouterr().out
    rates, end, best = map(int, re.findall(r"\d+", printed.splitlines()[0]))
    assert rates > 1 and best < end < 300 and "SIGKILL" in printed and "SIGTERM" in printed


def test_signals_save_and_exit_75_and_grouping_changes_no_bit(tmp_path, monkeypatch):
    def settings(folder, **train):
        return config(
            tmp_path / folder,
            model={"name": "mlp", "args": {"hidden": [6], "dropout": 0.3}},
            train={"steps": 12, "checkpoint_every": 100, "ema": 0.9, "precision": "mixed_float16", **train},
        )

    append, signals = History.append, {3: signal.SIGTERM, 6: signal.SIGINT}

    def append_and_signal(history, entry):
        append(history, entry)
        if entry["step"] in signals:
            os.kill(os.getpid(), signals[entry["step"]])

    towers.run(settings("whole", log_every=100))
    monkeypatch.setattr(History, "append", append_and_signal)
    for status, step in ((75, 3), (75, 6), (0, 12)):
        assert command("train", settings("stopped"), tmp_path) == status
        assert tensors(tmp_path / "stopped")["global_step"] == step
    np.testing.assert_equal(tensors(tmp_path / "stopped"), tensors(tmp_path / "whole"))
    assert any(name.endswith("dynamic_scale") for name in tensors(tmp_path / "whole"))
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_damaged_checkpoint_falls_back_and_logs_no_step_twice(run, finished, caplog):
    data = run / "checkpoints/ckpt-6.data-00000-of-00001"
    data.write_bytes(data.read_bytes()[:100] + b"flip" + data.read_bytes()[104:])
    (run / "checkpoints/ckpt-4.index").write_bytes(b"")
    (run / "checkpoints/checkpoint").write_text("model_che")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    towers.run(config(run))
    assert "ckpt-6, ckpt-4 is damaged" in caplog.text
    np.testing.assert_equal(tensors(run), tensors(finished))
    assert losses(run) == losses(finished)
    (events,) = run.glob("events.*")
    read = [tf.compat.v1.Event.FromString(record.numpy()) for record in tf.data.TFRecordDataset(str(events))]
    assert [event.step for event in read for value in event.summary.value if value.tag == "loss"] == [1, 2, 3, 4, 5, 6]


def test_a_checkpoint_that_cannot_be_read_just_now_is_left_alone(run, monkeypatch, caplog):
    data, before = run / "checkpoints/ckpt-6.data-00000-of-00001", files(run / "checkpoints")
    data.rename(run / "aside")
    data.symlink_to(data)  # Opening it is an error of the file system's, also for root.
    with pytest.raises(RunFailedError, match=r"Cannot read .*ckpt-6: .* left as it is; try again"):
        towers.run(config(run))
    (run / "aside").replace(data)

    load, failures = tf.train.load_checkpoint, [tf.errors.DataLossError(None, None, "Input/output error")]

    def failing_once(path):
        if failures:
            raise failures.pop()
        return load(path)

    monkeypatch.setattr(tf.train, "load_checkpoint", failing_once)
    assert checkpoints.newest(run / "checkpoints", had_one=True).state.step == 6
    assert files(run / "checkpoints") == before and "damaged" not in caplog.text


@pytest.mark.parametrize(("count", "mode"), [(1, "central"), (3, "replicated")])
def test_a_run_resumes_on_other_towers(run, finished, count, mode):
    for file in (run / "checkpoints").glob("ckpt-[46].*"):
        file.unlink()
    (run / "run.json").unlink()  # The checkpoints alone are enough.
    towers.run(config(run, devices={"count": count}, step={"variable_mode": mode}))
    resumed, whole = tensors(run), tensors(finished)
    assert resumed.keys() == whole.keys()
    for name in whole:
        np.testing.assert_allclose(resumed[name], whole[name], atol=1e-6, err_msg=name)


def test_a_run_never_silently_starts_again(run):
    for index in (run / "checkpoints").glob("*.index"):
        index.write_bytes(b"damaged")
    with pytest.raises(towers.TowersError, match="every one is damaged"):
        towers.run(config(run))
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(towers.TowersError, match="they are gone"):
        towers.run(config(run))


def test_another_run_cannot_take_the_folder(run):
    before = files(run)
    cases = {
        "another model's run: its model is 'mlp', not 'convnet'": {"model": {"name": "convnet"}},
        "its train.batch_size is 8, not 4": {"train": {"batch_size": 4}},
        "another model's run: it lacks hidden_1/kernel": {"data": {"name": "synthetic", "args": {"num_classes": 3}}},
        "was trained on the classes 0, 1, 2": {"data": {"name": "digits"}},
    }
    for message, sections in cases.items():
        with pytest.raises(towers.TowersError, match=message):
            towers.run(config(run, **sections))
    with RunFolder(load_config(config(run))) as holder:
        holder.lock_if_used()
        with pytest.raises(towers.TowersError, match="Another run is using"):
            towers.run(config(run))
    assert files(run) == before
    (run / "run.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(towers.TowersError, match=r"format 2.*Upgrade"):
        towers.run(config(run))


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path):
    settings = config(tmp_path, model={"name": "mlp", "args": {"hidden": [8000]}}, train={"keep_checkpoints": 1})
    towers.run(settings)
    before, limits = files(tmp_path / "checkpoints"), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert sorted(path.name for path in before) == ["checkpoint", "ckpt-6.data-00000-of-00001", "ckpt-6.index"]
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        with pytest.raises(RunFailedError, match=r"Cannot write .*ckpt-8.*make room"):
            towers.run({**settings, "train": {**settings["train"], "steps": 8}})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files(tmp_path / "checkpoints") == before


@pytest.mark.parametrize("steps", [15, 10_000])
def test_a_loss_that_stays_non_finite_stops_the_run_and_keeps_the_checkpoint(run, tmp_path, capsys, steps):
    settings = config(run, optimizer={"learning_rate": 1e30}, train={"steps": steps, "keep_checkpoints": 1})
    assert command("train", settings, tmp_path) == 1
    assert "has not been finite since step 8" in capsys.readouterr().err
    assert tensors(run)["global_step"] == 6
    assert logged(run)[-1]["loss"] is None and len(logged(run)) < 60


def test_a_measured_tuning_is_kept_with_the_run(tmp_path, capsys, monkeypatch):
    def tuning():
        reader = tf.train.load_checkpoint(f"{tmp_path}/checkpoints")
        return json.loads(reader.get_tensor("towers/state"))["tuning"]

    towers.run(config(tmp_path, step={"xla": "auto"}))
    measured = tuning()
    monkeypatch.setattr("towers.api.entry_point.settle", lambda *args: pytest.fail("It was measured again."))
    towers.run(config(tmp_path, step={"xla": "auto"}, train={"steps": 8}))
    assert measured and tuning() == measured
    assert "Step: xla" in capsys.readouterr().err
