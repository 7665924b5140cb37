"""`towers check`, from its flags to its report and its exit status."""

import contextlib
import getpass
import io
import json
import multiprocessing
import socket
from pathlib import Path

import pytest

import towers
from tests.support.checks import in_this_process
from tests.support.running_gpus import GPUS, on_gpus
from towers import cli
from towers.check.catalog import AXES
from towers.check.child import Child, ChildError
from towers.check.exactness import MODELS
from towers.check.models import CHECK_MODELS


def passing_on_gpus(*flags):
    """The command's own child processes get their GPUs from running_gpus.py."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = cli.main(["check", "--batch-size=2", "--seconds=0.01", "--json", *flags])
    report = json.loads(printed.getvalue())
    assert status == 0 and {check["status"] for check in report["checks"]} == {"ok"}, report
    assert len(report["cards"]) == len(GPUS)
    return report["checks"]


@pytest.mark.slow
@on_gpus
def test_copies_exactness_and_speed_run_on_simulated_gpus():
    checks = passing_on_gpus("--towers=2", "--only=copies,dense,function,replicated,no_xla,mlp,mirrored,towers")
    assert [check["part"] for check in checks] == ["copies", "exactness", "speed", "speed"]
    assert checks[-1]["figures"]["examples_per_second"] == pytest.approx(4000 / checks[-1]["figures"]["step_ms"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        ",".join(["--only=no_xla", *(model for model in MODELS if model != "cudnn")]),  # They have no cuDNN.
        "--only=mlp",
        "--only=resnet,mirrored,towers --towers=2",
    ],
)
@on_gpus
def test_the_other_checks_without_xla_pass_on_simulated_gpus(flags):
    assert passing_on_gpus(*flags.split())


@pytest.mark.slow
def test_every_model_is_exact_with_xla_on_logical_cpus(capsys, as_gpu):
    assert cli.main(["check", "--only=xla"]) == 0
    assert "28 of 28 checks are ok" in capsys.readouterr().out


def test_a_step_that_drops_an_example_is_reported_as_wrong(monkeypatch, capsys):
    def dropping_an_example(step, **options):
        return towers.function(lambda x, y: step(x[:-1], y[:-1]), **options)

    monkeypatch.setattr("towers.check.exactness.function", dropping_an_example)
    with in_this_process():
        assert cli.main(["check", "--only=dense,central,no_xla"]) == 1

    report, progress = capsys.readouterr()
    assert report.startswith("# towers check: on logical CPUs, NOT on GPUs\n\n**FAILED.** 1 of 2 checks are ok.")
    assert "| dense | function | central | no_xla | **WRONG** |" in report
    assert "| dense | tower_fn | central | no_xla | ok |" in report
    assert progress.startswith("No GPU, so the checks run on logical CPUs.")


def test_an_error_a_crash_and_a_hang_each_fail_one_check_and_are_anonymized(monkeypatch, capfd):
    def with_mishaps(child, target, real=Child.call, **arguments):
        will_hang = (arguments.get("api"), arguments.get("variable_mode")) == ("tower_fn", "central")
        child._timeout_s = 0.3 if will_hang else 60
        return real(child, f"tests.support.mishaps:{'check' if arguments else 'describe'}", **arguments)

    monkeypatch.setattr(Child, "call", with_mishaps)
    assert cli.main(["check", "--only=dense,xla"]) == 1

    report = capfd.readouterr().out
    results = [line.split(" | ")[4] for line in report.splitlines() if line.startswith("| dense")]
    assert results == ["**FAILED**", "**CRASHED**", "**HUNG**", "ok"]
    assert "ValueError: No luck for <user> on <host> in .../model.py" in report
    assert "signal 11" in report and "Last words of <user> on <host> in .../model.py" in report
    assert not [name for name in (getpass.getuser(), socket.gethostname(), str(Path.home())) if f" {name}" in report]
    assert not multiprocessing.active_children()


def fake_timings(monkeypatch, answer):
    """Fakes a machine with six GPUs, on which `answer(**case)` gives a step's milliseconds."""

    def call(_, target, **case):
        if not case:
            gpus = [{"device": f"GPU:{index}", "name": "A", "memory_mb": 8, "free_mb": None} for index in range(6)]
            return {"versions": {"cudnn": "9"}, "cards": gpus}
        step_ms = answer(**case)
        rate = 1000 * case["batch_size"] * case["towers"] / step_ms
        return {"status": "ok", "figures": {"step_ms": step_ms, "examples_per_second": rate, "first_step_s": 1}}

    monkeypatch.setattr(Child, "call", call)


def test_timings_are_compared_with_the_peers_and_a_peer_may_fail(monkeypatch, capsys):
    def answer(contender, towers, **_):
        if (contender, towers) == ("mirrored", 4):
            raise ChildError("hung", "NCCL waits.")
        return {"one_device": 10, "mirrored": 40, "towers": 16}[contender]

    fake_timings(monkeypatch, answer)
    assert cli.main(["check", "--only=mlp,one_device,mirrored,towers"]) == 0

    report = capsys.readouterr().out
    assert report.startswith("# towers check\n\n**Passed.** 8 of 9 checks are ok.\n\n| cuDNN |\n| --- |\n| 9 |\n")
    assert "| mlp | mirrored | 4 | **HUNG** | - | - | - | - |\n" in report
    assert (
        "| mlp | towers | 2 | 32,000 | 1.25x | 2.50x | 16.00 | 1.0 |\n"
        "| mlp | towers | 4 | 64,000 | 2.50x | - | 16.00 | 1.0 |\n"
        "| mlp | towers | 6 | 96,000 | 3.75x | 2.50x | 16.00 | 1.0 |\n"
    ) in report


@pytest.mark.parametrize(("nccl_ms", "advice"), [(8, 'Choose `all_reduce="nccl"`'), (9.8, "1.02x"), (None, "failed")])
def test_the_report_says_which_all_reduce_to_choose(monkeypatch, capsys, nccl_ms, advice):
    def answer(contender, **_):
        if contender == "towers_nccl" and not nccl_ms:
            raise ChildError("hung", "NCCL waits.")
        return nccl_ms if contender == "towers_nccl" else 10

    fake_timings(monkeypatch, answer)
    cli.main(["check", "--only=mlp,towers,towers_nccl"])
    report = capsys.readouterr().out
    assert advice in report and ('Keep `all_reduce="copies"`' in report) == (nccl_ms != 8)


def test_ctrl_c_keeps_what_is_done(monkeypatch, capsys):
    def answer(towers, **_):
        if towers > 1:
            raise KeyboardInterrupt
        return 10

    fake_timings(monkeypatch, answer)
    assert cli.main(["check", "--only=mlp,towers", "--towers=8,1", "--json"]) == 75
    report = json.loads(capsys.readouterr().out)
    assert not report["ok"] and [check["status"] for check in report["checks"]] == ["ok", "not run"]


def test_a_tensorflow_that_does_not_load_is_reported(monkeypatch, capsys):
    def call(*_):
        raise ChildError("crashed", "Illegal instruction")

    monkeypatch.setattr(Child, "call", call)
    assert cli.main(["check"]) == 1
    assert "- start: crashed\n\n````text\nIllegal instruction\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--only=dence", "Did you mean 'dense'?"),
        ("--towers=0", "--towers has '0'"),
        ("--timeout=nan", "--timeout is nan"),
        ("--seconds=400", "below --timeout"),
        ("--batch-size=0", "--batch-size=0"),
    ],
)
def test_a_bad_flag_is_refused(flag, message, capsys):
    assert cli.main(["check", flag]) == 2
    assert message in capsys.readouterr().err


def test_every_model_is_in_the_catalog():
    assert (tuple(MODELS), tuple(CHECK_MODELS)) == (AXES["exactness"]["model"], AXES["speed"]["model"])
