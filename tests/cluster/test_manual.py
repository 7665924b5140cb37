import re
import subprocess
import sys

import pytest

from tests.support.docs import ROOT, run_page


def test_the_examples_run(tmp_path):
    assert run_page("clusters.md", tmp_path)["result"].loss < 5


@pytest.mark.slow
def test_the_script_for_workers_also_runs_alone(tmp_path):
    assert len(run_page("workers.md", tmp_path)["model"].history.epoch) == 2


def test_the_predictions_are_the_models():
    page = (ROOT / "docs/scaling.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| ([^|]+) \| ([\d.]+) \| ([\d.]+) \| ([\d.]+) (\|.*%.*)$", page, re.MULTILINE)
    assert len(rows) == 7
    for label, megabytes, compute, gbit, estimates in rows:
        flags = ["--megabytes", megabytes, "--compute-ms", compute, "--gbit", gbit, *re.findall("--[a-z-]+", label)]
        printed = subprocess.check_output(
            [sys.executable, ROOT / "scripts/benchmarks/scaling_model.py", *flags], text=True
        )
        assert printed.splitlines()[-1] == f"| efficiency {estimates}"
