import json
import random

import pytest
import tensorflow as tf
from tensorflow.python.eager import context

import towers
from tests.support.simulated_gpus import run_with_gpus
from towers.compat.tensorflow.runtime import has_started
from towers.devices.configure import default_devices, require_devices
from towers.devices.request import DeviceRequest

v1 = tf.compat.v1


@pytest.fixture(autouse=True)
def no_renumbering(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def fresh(monkeypatch):
    """Makes `tf.config` act on a runtime that has not started, on a machine with this many GPUs."""

    def machine(gpus):
        runtime = context.Context()
        names = [("CPU", 0), *(("GPU", index) for index in range(gpus))]
        listed = [f"/physical_device:{kind}:{index}".encode() for kind, index in names]
        monkeypatch.setattr(context.pywrap_tfe, "TF_ListPhysicalDevices", lambda: listed)
        monkeypatch.setattr(context, "context", lambda: runtime)

    yield machine
    monkeypatch.undo()


def names(kind, *indexes):
    return [f"/device:{kind}:{index}" for index in indexes]


def test_a_request_that_the_runtime_satisfies_is_harmless():
    assert default_devices() == towers.configure_devices() == names("CPU", *range(8))
    assert towers.configure_devices(2, virtual=True) == default_devices() == names("CPU", 0, 1)
    with pytest.raises(towers.TowersError, match=r"9 logical CPUs.*restart the kernel"):
        towers.configure_devices(9)


def test_devices_can_be_listed_and_then_configured(fresh):
    fresh(0)
    assert [device.name for device in towers.list_devices().devices] == names("CPU", 0)
    assert towers.configure_devices(4) == towers.configure_devices(4) == names("CPU", 0, 1, 2, 3)
    assert not has_started()
    with pytest.raises(towers.TowersError, match=r"already been configured, and it has 4\. Call towers\.configure"):
        towers.configure_devices(5)


def test_a_session_with_its_own_config_has_the_devices():
    base = v1.ConfigProto(inter_op_parallelism_threads=1)
    config = towers.session_config(base)
    assert (config.inter_op_parallelism_threads, config.allow_soft_placement, base.device_count) == (1, False, {})
    with v1.Session(graph=tf.Graph(), config=config) as session:
        assert len(session.list_devices()) == 8
    with pytest.raises(towers.TowersError, match="all its sessions must agree"):
        towers.session_config(v1.ConfigProto(gpu_options={"visible_device_list": "1"}))


def test_chosen_gpus_are_numbered_again(fresh):
    fresh(4)
    assert towers.configure_devices(ids=[3, 1]) == names("GPU", 1, 0)
    options = towers.session_config().gpu_options
    assert (options.visible_device_list, options.allow_growth) == ("1,3", True)
    with pytest.raises(towers.TowersError, match="GPU:0 is on CUDA's GPU 1, GPU:1 is on CUDA's GPU 3"):
        require_devices(["gpu:3"])
    for conflict in ({"ids": [0]}, {"count": 3}, {"memory_limit_mb": 5}, {"memory_growth": False}):
        with pytest.raises(towers.TowersError, match="already been configured"):
            towers.configure_devices(**conflict)


def test_gpus_are_split_only_on_request(fresh):
    fresh(2)
    with pytest.raises(towers.TowersError, match="set virtual to true"):
        towers.configure_devices(3)
    for _ in range(2):
        assert towers.configure_devices(3, virtual=True, memory_limit_mb=64) == names("GPU", 0, 1, 2)
    gpus = towers.session_config(towers.session_config()).gpu_options.experimental.virtual_devices
    assert [list(gpu.memory_limit_mb) for gpu in gpus] == [[64, 64], [64]]


def test_asking_for_cpus_hides_the_gpus(fresh):
    fresh(2)
    assert towers.configure_devices(2, kind="cpu") == names("CPU", 0, 1)
    assert towers.session_config().device_count == {"CPU": 2, "GPU": 0}


@pytest.mark.parametrize("gpus", [0, 2])
def test_the_error_for_a_renumbered_gpu_shows_the_map(fresh, gpus, monkeypatch):
    fresh(gpus)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,6")
    for request in (lambda: require_devices(["GPU:5"]), lambda: towers.configure_devices(ids=[5])):
        with pytest.raises(towers.TowersError, match="physical GPU 5 is GPU:0, physical GPU 6 is GPU:1"):
            request()


def test_other_jobs_and_partial_names_are_let_through():
    require_devices(["/job:ps/task:3/gpu:7", "cpu", "/job:localhost/replica:0/task:0/cpu:7", ""])
    with pytest.raises(towers.TowersError, match=r"There is no /device:CPU:8.*configure_devices\(9"):
        require_devices(["cpu:8"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kind": "GPU"}, "TensorFlow has none"),
        ({"kind": "gpus"}, "Did you mean 'gpu'"),
        *(({"count": count}, "whole number") for count in (0, True, 1.5, "2", 10**6)),
        *(({"ids": ids}, "list of GPU numbers") for ids in ([], "0,1", [-1], 0)),
        ({"ids": [1, 1]}, "twice"),
        ({"memory_limit_mb": float("nan")}, "megabytes"),
        ({"kind": "cpu", "ids": [0]}, "apply to GPUs"),
    ],
)
def test_bad_requests(arguments, message):
    with pytest.raises(towers.TowersError, match=message):
        towers.configure_devices(**arguments)


def test_towers_divide_evenly_over_gpus():
    rng = random.Random(0)
    for _ in range(200):
        count, gpus = rng.randint(1, 40), rng.sample(range(16), rng.randint(1, 8))
        shares = DeviceRequest(count, virtual=True).towers_per_gpu(gpus)
        assert list(shares) == gpus[:count]
        assert sum(shares.values()) == count
        assert 1 <= min(shares.values()) >= max(shares.values()) - 1


@pytest.mark.slow
def test_on_simulated_gpus():
    script = """
        import json, tensorflow as tf, towers
        listed = [device.name for device in towers.list_devices().devices]
        chosen = towers.configure_devices(ids=[0, 2])
        copies = towers.list_devices(self_test=True).copies
        errors = []
        text = tf.constant(["a"])
        for soft, fn in [(True, tf.strings.upper), (True, tf.function(tf.strings.upper)), (False, tf.strings.upper)]:
            tf.config.set_soft_device_placement(soft)
            try:
                with towers.strict_device("gpu:1"):
                    fn(text)
            except towers.TowersError as error:
                errors.append(str(error))
        started = [device.name for device in tf.config.list_logical_devices("GPU")]
        print(json.dumps([listed, chosen, started, [copy.error for copy in copies], errors]))
    """
    listed, chosen, started, copies, errors = json.loads(run_with_gpus(3, script).splitlines()[-1])
    assert listed == names("CPU", 0) + names("GPU", 0, 1, 2)
    assert chosen == started == names("GPU", 0, 1)
    assert copies == [None] * 6
    assert ["no GPU kernel for StringUpper" in error for error in errors[:2]] == [True, True]
    assert "StringUpper" in errors[2] and "kernel" in errors[2]
