"""Every test process has eight logical CPUs and, apart from the tests marked `gpu`, no use for a GPU."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import pytest
import tensorflow as tf

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 8
)
tf.config.set_visible_devices([], "GPU")


@pytest.fixture(autouse=True)
def _forget_configured_devices(monkeypatch):
    monkeypatch.setattr("towers.devices.configure._configured", [])
