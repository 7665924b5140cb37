"""Times a training step of towers beside its peers, on this machine's GPUs or else on logical CPUs.

    python scripts/benchmark.py [MODEL:TOWERS ...] [--contenders A,B] [--json FILE] [--chart FILE]

Every contender has a process of its own, with the same batch, optimizer and oneDNN setting. They start one after
another, and then take turns for some rounds. The figure is the median of the rounds, with their range. The
ratio to the first contender is the median of the rounds' own ratios, which the machine's drift affects less.

A contender written NAME@FOLDER imports towers from that checkout, to compare two commits.
"""

import argparse
import importlib.util
import json
import operator
import os
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

WORK = ["mlp:2", "deep:2", "deep:8", "cnn:2", "resnet:2", "embedding:2"]
PEERS = ["central", "mirrored", "by_hand"]
DEFAULT = ["towers", "function", "parallelize", *PEERS, "keras_fit", "one_device"] + ["torch"] * bool(
    importlib.util.find_spec("torch")
)
EXTRA = ["towers_no_xla", "towers_replicated", "towers_100k"]
EXTRA += [f"without_{name}" for name in ("fused_updates", "handles", "layer_norm", "small_updates")]


def serve(contender, model, towers, batch_size):
    """A contender's process: reports its first step, then makes as many steps as each line of its input asks."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    try:
        module = importlib.import_module("benchmark_torch" if contender == "torch" else "benchmark_contenders")
        print("{}", file=answers)
        sys.stdin.readline()  # Its turn to start.
        run = module.make(contender, model, int(towers), int(batch_size))
        started = time.perf_counter()
        run(1)
    except Exception as error:
        print(
            json.dumps({"error": f"{type(error).__name__}: {str(error).strip().splitlines()[-1].strip()}"}),
            file=answers,
        )
        return
    first = {"first_step_s": time.perf_counter() - started, "tuning": getattr(run, "note", dict)()}
    print(json.dumps(first), file=answers)
    for line in sys.stdin:
        step_ms = 1000 * run(int(line)) / int(line)
        print(json.dumps({"step_ms": step_ms, **memory()}), file=answers)


def memory():
    """The peak resident memory, and how much of it is not libraries' code, which Linux maps from their files."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    status = Path("/proc/self/status").read_text() if sys.platform == "linux" else "RssFile: 0"
    return {"peak_mb": peak, "peak_data_mb": peak - int(status.partition("RssFile:")[2].split()[0]) / 2**10}


def ask(process, steps=None):
    if steps:
        print(steps, file=process.stdin, flush=True)
    return json.loads(process.stdout.readline() or '{"error": "its process died"}')


def measure(work, options):
    """Each contender's result for one MODEL:TOWERS."""
    environ = {"TF_ENABLE_ONEDNN_OPTS": "1", "TF_CPP_MIN_LOG_LEVEL": "3", **os.environ}
    results, processes, steps = {}, {}, {}
    try:
        for contender in options.contenders.split(","):
            name, _, checkout = contender.partition("@")
            own = environ | ({"PYTHONPATH": checkout} if checkout else {})
            command = [sys.executable, __file__, "--serve", name, *work.split(":"), str(options.batch_size)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            processes[contender] = subprocess.Popen(command, env=own, text=True, **pipes)
        imported = {contender: ask(process) for contender, process in processes.items()}
        for contender, process in processes.items():
            results[contender] = imported[contender] or ask(process, 1)
            if "error" not in results[contender]:
                ask(process, 3)
                steps[contender] = max(3, round(1000 * options.seconds / ask(process, 3)["step_ms"]))
        rounds = [{name: ask(processes[name], count) for name, count in steps.items()} for _ in range(options.rounds)]
    finally:
        for process in processes.values():
            process.communicate()
    for name in steps:
        times = [each[name]["step_ms"] for each in rounds]
        results[name] |= rounds[-1][name] | {"step_ms": statistics.median(times), "rounds_ms": times}
    return results


def report(work, results):
    first = next(iter(results.values())).get("rounds_ms")
    print(f"\n{work:<32} step ms (range)         / first   first step s   peak MB   less code")
    for name, result in results.items():
        if "error" in result:
            print(f"  {name:<31}does not run: {result['error'][:90]}")
            continue
        spread = f"{result['step_ms']:.2f} ({min(result['rounds_ms']):.2f}-{max(result['rounds_ms']):.2f})"
        ratio = f"{statistics.median(map(operator.truediv, result['rounds_ms'], first)):.2f}x" if first else ""
        costs = f"{result['first_step_s']:>15.1f}{result['peak_mb']:>10.0f}{result['peak_data_mb']:>12.0f}"
        print(f"  {name:<31}{spread:<25}{ratio:>6}{costs}  {result['tuning'] or ''}")
    sys.stdout.flush()


def draw(everything, path):
    from matplotlib.figure import Figure

    columns = min(3, len(everything))
    rows = -(-len(everything) // columns)
    figure = Figure(figsize=(4.4 * columns, 2.8 * rows), layout="constrained")
    for number, (work, results) in enumerate(everything.items(), 1):
        timed = {name: result for name, result in results.items() if "error" not in result}
        medians = [result["step_ms"] for result in timed.values()]
        spread = [
            [abs(end(result["rounds_ms"]) - result["step_ms"]) for result in timed.values()] for end in (min, max)
        ]
        colors = ["tab:blue" if name.startswith(("towers", "parallelize")) else "silver" for name in timed]
        axes = figure.add_subplot(rows, columns, number)
        axes.barh(list(timed), medians, xerr=spread, color=colors)
        axes.set(title=work.replace(":", ", ") + " towers", xlabel="milliseconds a step")
        axes.invert_yaxis()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "work", nargs="*", default=WORK, help=f"default: {' '.join(WORK)}; also normalized, embedding_100k"
    )
    parser.add_argument("--contenders", default=",".join(DEFAULT), help=f"default: %(default)s; also {','.join(EXTRA)}")
    parser.add_argument("--batch_size", type=int, default=128, help="global; a multiple of the number of towers")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.5, help="of each contender in each round")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--chart", type=Path)
    options, everything = parser.parse_args(), {}
    for work in options.work:
        everything[work] = measure(work, options)
        report(work, everything[work])
        if options.json:
            options.json.write_text(json.dumps(everything, indent=2))
    if options.chart:
        draw(everything, options.chart)


if __name__ == "__main__":
    serve(*sys.argv[2:]) if sys.argv[1:2] == ["--serve"] else main()
