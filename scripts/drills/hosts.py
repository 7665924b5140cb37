"""Runs `fit` on separate hosts, counts the bytes on their links, and disconnects one. Needs root and iproute2.

    python scripts/drills/hosts.py [--hosts 3]

A host is a network namespace. Its only link is a veth to a bridge in one more namespace, and it has no route beyond
that, so nothing reaches this machine's own network. Packets are not merged, so every header is counted.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BATCH, STEPS, EPOCHS, TIMEOUT_S, DEADLINE_S = 24, 5, 4, 30, 900
DISCONNECT_AT = 2 * STEPS + 2


def sent_bytes(process="self"):
    """The bytes sent so far by the host on which this process runs."""
    line = next(line for line in Path(f"/proc/{process}/net/dev").read_text().splitlines() if "eth0:" in line)
    return int(line.partition(":")[2].split()[8])


def run_worker(compress):
    import keras
    import numpy as np

    import towers

    devices, cluster = towers.configure_devices(2, kind="cpu"), towers.join_cluster(timeout_s=TIMEOUT_S)
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((64,)), *(keras.layers.Dense(n, "tanh") for n in (*[1024] * 4, 1))])
    towers.parallelize(model, devices, compress=compress).compile(keras.optimizers.Adam(1e-4), "mse")
    x = np.random.default_rng(0).normal(size=(BATCH * STEPS, 64)).astype(np.float32)

    def log_step(batch, logs):
        print(json.dumps({"step": int(model.optimizer.iterations), "sent": sent_bytes()}), flush=True)

    callbacks = [
        keras.callbacks.BackupAndRestore("backup"),
        keras.callbacks.LambdaCallback(on_train_batch_begin=log_step),
    ]
    try:
        model.fit(x, x[:, :1], BATCH, EPOCHS, 0, callbacks, shuffle=False)
    except towers.TowersError as error:
        print(json.dumps({"error": str(error), "time": time.time()}), flush=True)
        sys.exit(1)
    np.save(f"weights_{cluster.index}.npy", np.concatenate([weight.ravel() for weight in model.get_weights()]))


def ip(*words):
    subprocess.run(["ip", *words], check=True)


@contextlib.contextmanager
def network(count):
    """Yields the namespaces of the switch and the hosts."""
    switch, *hosts = names = [f"towers-{os.getpid()}-{name}" for name in ("switch", *range(count))]
    with contextlib.ExitStack() as stack:
        for name in names:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
            ip("-n", name, "link", "set", "lo", "up")
        ip("-n", switch, "link", "add", "name", "br0", "up", "type", "bridge")
        for number, host in enumerate(hosts):
            veth = "type", "veth", "peer", "name", "eth0", "netns", host
            ip("-n", switch, "link", "add", "name", f"port{number}", *veth)
            ip("-n", switch, "link", "set", "dev", f"port{number}", "master", "br0", "up")
            ip("-n", host, "address", "add", f"{address(number)}/24", "dev", "eth0")
            ip("-n", host, "link", "set", "dev", "eth0", "gso_max_segs", "1", "up")
        yield switch, hosts


def address(number):
    return f"10.77.0.{number + 1}"


@contextlib.contextmanager
def job(hosts, folder, compress):
    """Yields the workers' processes. Each has a folder of its own, as on hosts that share no files."""
    cluster = {"worker": [f"{address(number)}:2222" for number in range(len(hosts))]}
    with contextlib.ExitStack() as stack:
        processes = []
        for index, host in enumerate(hosts):
            (own := folder / str(index)).mkdir(parents=True, exist_ok=True)
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            command = ["ip", "netns", "exec", host, sys.executable, str(Path(__file__).resolve()), f"--work={compress}"]
            log = stack.enter_context((own / "log").open("w"))
            processes.append(
                subprocess.Popen(command, env=os.environ | {"TF_CONFIG": config}, stdout=log, stderr=log, cwd=own)
            )
            stack.callback(processes[-1].wait)
            stack.callback(processes[-1].kill)
        yield processes


def logged(folder, index):
    lines = (folder / str(index) / "log").read_text().splitlines()
    return [json.loads(line) for line in lines if line.startswith('{"') and line.endswith("}")]


def finished(hosts, folder, compress):
    """Runs the job to its end, and returns its weights, which must have the same bits on every host."""
    import numpy as np

    with job(hosts, folder, compress) as processes:
        assert [process.wait(DEADLINE_S) for process in processes] == [0] * len(hosts), (folder / "0/log").read_text()
    first, *others = (np.load(folder / f"{index}/weights_{index}.npy") for index in range(len(hosts)))
    assert all(first.tobytes() == other.tobytes() for other in others)
    return first


def count_bytes(hosts, folder, compress):
    """Counts from the second epoch's first step to the last epoch's, including what is sent between epochs."""
    weights = finished(hosts, folder, compress)
    ring_bytes = 2 * (len(hosts) - 1) / len(hosts) * weights.nbytes
    counts = [[entry["sent"] for entry in logged(folder, index)] for index in range(len(hosts))]
    ratios = [(own[-STEPS] - own[STEPS]) / (STEPS * (EPOCHS - 2)) / ring_bytes for own in counts]
    print(
        f"compress {compress}: the hosts send {', '.join(f'{r:.3f}' for r in ratios)} times a ring all-reduce's bytes."
    )
    assert max(ratios) <= (1.1 if compress == "none" else 0.55)
    return weights


def disconnect_a_host(switch, hosts, folder, expected):
    last, deadline = len(hosts) - 1, time.monotonic() + DEADLINE_S
    with job(hosts, folder, "none") as processes:
        began = None
        while began is None or sent_bytes(processes[last].pid) < began + expected.nbytes // 10:
            assert time.monotonic() < deadline and all(process.poll() is None for process in processes)
            began = began or next(
                (entry["sent"] for entry in logged(folder, last) if entry["step"] == DISCONNECT_AT), None
            )
            time.sleep(0.002)
        ip("-n", switch, "link", "set", "dev", f"port{last}", "down")
        disconnected, passed = time.time(), (sent_bytes(processes[last].pid) - began) / expected.nbytes
        assert [process.wait(2 * TIMEOUT_S) for process in processes] == [1] * len(hosts)
    print(
        f"Host {last} was disconnected in step {DISCONNECT_AT + 1}, once it had sent {passed:.2f} times the gradients."
    )
    for index in range(len(hosts)):
        report = logged(folder, index)[-1]
        print(f"Worker {index}, after {report['time'] - disconnected:.1f} s: {report['error']}")
        unreachable = [last] if index < last else range(last)  # The disconnected host may name any of the others.
        assert report["time"] - disconnected < TIMEOUT_S and any(
            address(other) in report["error"] for other in unreachable
        )
    ip("-n", switch, "link", "set", "dev", f"port{last}", "up")
    assert finished(hosts, folder, "none").tobytes() == expected.tobytes()
    print(f"Started again at step {logged(folder, last)[0]['step'] + 1}, it ends bit for bit as an uninterrupted job.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=3, choices=range(2, 17))
    parser.add_argument("--work", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        return run_worker(options.work)
    with tempfile.TemporaryDirectory() as folder, network(options.hosts) as (switch, hosts):
        weights = {kind: count_bytes(hosts, Path(folder, kind), kind) for kind in ("none", "float16", "bfloat16")}
        disconnect_a_host(switch, hosts, Path(folder, "disconnected"), weights["none"])


if __name__ == "__main__":
    main()
