import json
from xml.etree import ElementTree

import numpy as np
import pytest
import tensorflow as tf

from towers import cli
from towers.devices.inventory import PhysicalGpu
from towers.devices.report import bench, copies, listing
from towers.devices.report.listing import Device, Machine


@pytest.fixture(autouse=True)
def scratch(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def run(line):
    return cli.main(["devices", *line.split()])


def test_json_lists_the_devices_and_says_why_there_is_no_gpu(capsys):
    assert run("--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert [device["name"] for device in report["devices"]] == [f"/device:CPU:{index}" for index in range(8)]
    assert report["why_no_gpu"]
    assert [copy["error"] for copy in report["copies"]] == [None, None]


def test_the_three_numberings_stand_side_by_side(monkeypatch, capsys):
    gpus = [PhysicalGpu(0, None, "T400", "a", 2048, 1900), PhysicalGpu(1, 0, "A100", "b", 40960, 40000)]
    devices = [Device("/device:CPU:0", "CPU"), *(Device(f"/device:GPU:{i}", "A100", 0, 1, 4096) for i in (0, 1))]
    monkeypatch.setattr(listing, "list_devices", lambda **_: Machine(devices, gpus, "580.1", None, [], []))
    assert run("") == 0
    assert [line.rstrip() for line in capsys.readouterr().out.splitlines()[:5]] == [
        "TensorFlow     CUDA    nvidia-smi  Hardware  Memory",
        "/device:CPU:0  -       -           CPU       -",
        "/device:GPU:0  0       1           A100      limit 4,096 MB",
        "/device:GPU:1  0       1           A100      limit 4,096 MB",
        "not used       hidden  0           T400      1,900 of 2,048 MB free",
    ]


def test_a_corrupting_copy_names_its_pair(monkeypatch, capsys):
    def faulty(value, device, copy=copies._copy):
        if tf.is_tensor(value) and value.device.endswith("CPU:1") and device.endswith("CPU:0"):
            value = np.append(value.numpy()[:-3], np.zeros(3, np.float32))
        return copy(value, device)

    monkeypatch.setattr(copies, "_copy", faulty)
    assert run("") == 1
    out = capsys.readouterr().out
    assert "The copy from /device:CPU:1 to /device:CPU:0 changed 3 of 1,048,576 values" in out
    assert out.count("The copy from") == 1


def test_bench_times_both_ops_and_draws_them(capsys):
    assert run("--bench --max-size 128 --chart times.svg --json") == 0
    timings = json.loads(capsys.readouterr().out)["timings"]
    assert [(t["op"], t["size"]) for t in timings] == [(op, n) for op in ("matmul", "inverse") for n in (32, 64, 128)]
    assert all(timing["ms"] > 0 for timing in timings)
    assert ElementTree.parse("times.svg").getroot().tag.endswith("svg")


def test_bench_refuses_a_time_from_the_wrong_device(monkeypatch, capsys):
    def elsewhere(x):
        with tf.device("/cpu:1"):
            return x @ x

    monkeypatch.setitem(bench._OPS, "matmul", elsewhere)
    assert run("--bench --max-size 32") == 2
    assert "MatMul ran on /device:CPU:1" in capsys.readouterr().err


def test_a_config_for_two_virtual_gpus(tmp_path, capsys):
    flags = "--cards 2 --visible-device-list 1 --count 2 --virtual --memory-limit-mb 512"
    assert run(f"--config-proto c.pb {flags} --json") == 0
    data, report = (tmp_path / "c.pb").read_bytes(), json.loads(capsys.readouterr().out)
    options = {"visible_device_list": "1", "experimental": {"virtual_devices": [{"memory_limit_mb": [512, 512]}]}}
    assert tf.compat.v1.ConfigProto.FromString(data) == tf.compat.v1.ConfigProto(gpu_options=options)
    assert (report["config_proto"], report["devices"][-1]) == (data.hex(), {"name": "/device:GPU:1"})
    assert run("--config-proto c.pb") == 2
    assert (tmp_path / "c.pb").read_bytes() == data


def test_a_session_takes_the_written_config(tmp_path):
    assert run("--config-proto c.pb --count 3 --kind cpu") == 0
    config = tf.compat.v1.ConfigProto.FromString((tmp_path / "c.pb").read_bytes())
    with tf.compat.v1.Session(graph=tf.Graph(), config=config) as session:
        assert len(session.list_devices()) == 3


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--config-proto c.pb --cards 1 --count 2 --virtual --visible-device-list 1", "cannot pick a virtual GPU"),
        ("--config-proto c.pb --cards 1 --visible-device-list /device:GPU:1", "must be GPU numbers"),
        ("--config-proto c.pb --cards 2 --visible-device-list 0;1", "must be GPU numbers"),
        ("--config-proto c.pb --cards 2 --visible-device-list 0,0", "twice"),
        ("--config-proto c.pb --cards 1 --count 2 --virtual", "Set memory_limit_mb"),
        ("--config-proto nowhere/c.pb", "folder that exists"),
        ("--kind gpu", "TensorFlow has none"),
        ("--chart c.svg", "without --bench"),
        ("--bench --chart c.txt", ".svg, .png or .pdf"),
        ("--bench --max-size 5", "from 32"),
    ],
)
def test_bad_input_writes_nothing(line, message, tmp_path, capsys):
    assert run(line) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
