"""What a release stored opens in this one.

format_1/run is what commit c09de99 left when SIGTERM stopped job.yaml at step 6 of 12, with the two paths in its
config.yaml made relative. finished.npz has the last checkpoint of that commit's own resume. Neither is ever rewritten.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support import runs
from tests.support.reference import assert_close
from towers import cli


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "stored"))
    return Path.cwd()


@pytest.mark.parametrize(
    ("config", "flags"),
    [("job.yaml", []), ("run/config.yaml", ["--set", "step.variable_mode=replicated"])],
    ids=["as started", "replicated, from its stored config"],
)
def test_it_resumes_to_the_releases_weights(stored, config, flags):
    logged = runs.logged(stored / "run")

    assert cli.main(["train", "--config", str(stored / config), *flags]) == 0

    assert_close(runs.tensors(stored / "run"), dict(np.load(stored / "finished.npz")))
    assert runs.logged(stored / "run")[:3] == logged
    assert [entry["step"] for entry in runs.logged(stored / "run")] == [2, 4, 6, 8, 10, 12]


def test_it_is_scored_and_exported_as_it_stands(stored, capsys):
    assert cli.main(["export", "--config", str(stored / "job.yaml"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["step"] == 6
    assert (stored / "run/export/model.keras").exists()
