import re
import subprocess
import sys

from tests.support.docs import ROOT, run_page


def test_the_examples_for_workers_also_run_alone(tmp_path):
    page = run_page("clusters.md", tmp_path)
    assert len(page["model"].history.epoch) == 2
    assert page["result"].loss < 5


def test_the_launchers_example_runs(tmp_path):
    run_page("launching.md", tmp_path)


def test_the_predictions_are_the_models():
    page = (ROOT / "docs/speed.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| ([^|]+) \| ([\d.]+) \| ([\d.]+) \| ([\d.]+) (\|.*%.*)$", page, re.MULTILINE)
    assert len(rows) == 7
    for label, megabytes, compute, gbit, estimates in rows:
        flags = ["--megabytes", megabytes, "--compute-ms", compute, "--gbit", gbit, *re.findall("--[a-z-]+", label)]
        printed = subprocess.check_output(
            [sys.executable, ROOT / "scripts/benchmarks/scaling_model.py", *flags], text=True
        )
        assert printed.splitlines()[-1] == f"| efficiency {estimates}"
