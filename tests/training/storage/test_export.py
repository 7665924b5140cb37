import shutil

import numpy as np
import pytest
import tensorflow as tf

from tests.support.runs import config, files
from towers.errors import RunFailedError
from towers.training.config.reading import load_config
from towers.training.opening import open_job
from towers.training.storage.export import export

X = np.ones((1, 4, 4, 1), "f")
OWN = ("notes.txt", "lite/model.tflite", "saved_model/assets.extra/tf_serving_warmup_requests")


@pytest.fixture
def exported(tmp_path):
    """A job whose weights have changed since its export, and the files that a user has added to that."""
    job = open_job(load_config(config(tmp_path)))
    export(job, tmp_path / "export")
    own = {tmp_path / "export" / name: name.encode() for name in OWN}
    for path, content in own.items():
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
    job.model.variables["logits/bias"].assign_add(np.ones(3))
    return job, own


def assert_is_served(job, folder):
    served = tf.saved_model.load(str(folder / "saved_model")).signatures["serving_default"](inputs=X)
    np.testing.assert_allclose(served["outputs"], job.model.source(X), atol=1e-6)


def test_a_new_export_keeps_the_users_files(exported, tmp_path):
    job, own = exported
    before = files(tmp_path)
    export(job, tmp_path / "export")
    assert files(tmp_path).keys() == before.keys() and own.items() <= files(tmp_path).items()
    assert_is_served(job, tmp_path / "export")


def test_an_export_that_fails_half_way_keeps_the_users_files_and_serves_no_mixture(exported, tmp_path, monkeypatch):
    job, own = exported

    def move(source, target, move=shutil.move):
        if target.name == "fingerprint.pb":
            raise OSError(28, "No space left on device")
        move(source, target)

    with monkeypatch.context() as patch, pytest.raises(RunFailedError, match="No space left"):
        patch.setattr(shutil, "move", move)
        export(job, tmp_path / "export")
    assert own.items() <= files(tmp_path).items()
    assert not tf.saved_model.contains_saved_model(str(tmp_path / "export/saved_model"))
    export(job, tmp_path / "export")
    assert_is_served(job, tmp_path / "export")
