import re
import subprocess
import sys

from tests.support.docs import ROOT, run_page


def test_the_examples_run(tmp_path):
    assert run_page("clusters.md", tmp_path)["result"].loss < 5


def test_the_estimates_are_the_models():
    page = (ROOT / "docs/scaling.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| [^|]+ \| ([\d.]+) \| ([\d.]+) \| ([\d.]+) (\|.*%.*)$", page, re.MULTILINE)
    assert len(rows) == 5
    for megabytes, compute, gbit, estimates in rows:
        flags = ["--megabytes", megabytes, "--compute-ms", compute, "--gbit", gbit]
        printed = subprocess.check_output([sys.executable, ROOT / "scripts/scaling_model.py", *flags], text=True)
        assert printed.splitlines()[-1] == f"| efficiency {estimates}"
