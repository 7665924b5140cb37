"""Prints and draws what benchmark.py has measured."""

import operator
import statistics
from pathlib import Path
from typing import Any

Results = dict[str, dict[str, Any]]
"""Each contender's figures. Those of its steps inside a `tf.function` loop are under `loop`."""

LOOPS = ["central", "mirrored", "by_hand"]
PEERS = {"towers": [LOOPS], "function": [LOOPS], "parallelize": [["keras_fit"], ["keras_jax"]]}


def time_ratio(one: dict[str, Any], other: dict[str, Any]) -> float:
    """One's time over the other's. Contenders of two groups never took turns, so each is compared with the first."""
    if one["group"] == other["group"]:
        return statistics.median(map(operator.truediv, one["rounds_ms"], other["rounds_ms"]))
    return one.get("over_first", float("nan")) / other.get("over_first", float("nan"))


def print_results(work: str, results: Results) -> None:
    print(f"\n{work:<32} step ms (range)         / first   first step s   peak MB   less code")
    for name, result in results.items():
        if "error" in result:
            print(_row(name, result))
            continue
        costs = f"{result['first_step_s']:>15.1f}{result['peak_mb']:>10.0f}{result['peak_data_mb']:>12.0f}"
        print(f"{_row(name, result)}{costs}  {result['tuning'] or ''}")
    if looped := _looped(results):
        print(f"{work}, in a tf.function loop")
        print("\n".join(_row(name, result) for name, result in looped.items()))


def print_summary(everything: dict[str, Results]) -> None:
    """How many times as fast as its fastest peer each of ours is, and its peak memory over the leanest peer's."""
    lines = []
    for work, results in everything.items():
        for name in results:
            for peers in PEERS.get(name.partition("@")[0], []):
                looped = _looped(results)
                speeds = [_speed_up(each, name, peers) for each in (results, looped, looped | {name: results[name]})]
                if any(speeds):
                    columns = "".join(f"{speed:<22}" for speed in speeds)
                    lines.append(f"{work:<14}{name:<14}{columns}{_memory(results, name, peers)}")
    if lines:
        titles = "".join(f"{title:<22}" for title in ("eager", "in a loop", "eager, peer in a loop"))
        print(f"\n{'Times as fast':<28}{titles}peak memory (less code)", *lines, sep="\n")


def print_comparison(everything: dict[str, Results], other: Path) -> None:
    """This checkout's figures over those of the other. The first step and the memory are measured only once."""
    print(f"\nThis checkout over {other}\n{'':<38}{'eager':>8}{'in a loop':>12}{'first step':>12}{'peak MB':>10}")
    for work, results in everything.items():
        for name in (name for name in results if "@" not in name):
            ours, theirs = results[name], results[f"{name}@{other}"]
            if "over_first" not in ours:
                print(f"{work:<14}{name:<24}does not run in both")
                continue
            loop = f"{ours['loop']['over_first']:.2f}x" if "over_first" in ours.get("loop", {}) else "-"
            first, memory = (ours[key] / theirs[key] for key in ("first_step_s", "peak_mb"))
            print(f"{work:<14}{name:<24}{ours['over_first']:>7.2f}x{loop:>12}{first:>11.2f}x{memory:>9.2f}x")


def _row(name: str, result: dict[str, Any]) -> str:
    if "error" in result:
        return f"  {name:<31}does not run: {result['error'][:90]}"
    spread = f"{result['step_ms']:.2f} ({min(result['rounds_ms']):.2f}-{max(result['rounds_ms']):.2f})"
    ratio = f"{result['over_first']:.2f}x" if "over_first" in result else ""
    return f"  {name:<31}{spread:<25}{ratio:>6}"


def _looped(results: Results) -> Results:
    return {name: result["loop"] for name, result in results.items() if "loop" in result}


def _timed(results: Results, names: list[str]) -> list[str]:
    return [name for name in names if "rounds_ms" in results.get(name, {})]


def _speed_up(results: Results, name: str, peers: list[str]) -> str:
    if not (_timed(results, [name]) and _timed(results, peers)):
        return ""
    speed_up, peer = min((time_ratio(results[peer], results[name]), peer) for peer in _timed(results, peers))
    return f"{speed_up:.2f}x {peer}"


def _memory(results: Results, name: str, peers: list[str]) -> str:
    peer = min(_timed(results, peers), key=lambda peer: results[peer]["peak_mb"])
    total, data = (results[name][key] / results[peer][key] - 1 for key in ("peak_mb", "peak_data_mb"))
    return f"{total:+.0%} ({data:+.0%}) {peer}"


def draw(everything: dict[str, Results], path: Path) -> None:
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
