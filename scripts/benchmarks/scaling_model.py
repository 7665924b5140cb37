"""The scaling model of docs/speed.md: prints its predictions, or with --check compares it with local runs.

python scripts/benchmarks/scaling_model.py --megabytes 102 --compute-ms 200 --gbit 10 --latency-ms 0.5
python scripts/benchmarks/scaling_model.py --check
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import time

HOSTS, GPUS_PER_HOST = (2, 4, 8, 16, 32, 64), 8
BUCKETS, BACKWARD_SHARE, HOST_BYTES_PER_SECOND = 8, 2 / 3, 20e9
CHECKED_WORKERS, CHECKED_BYTES = (2, 3, 4), (4 << 10, 1 << 20, 16 << 20)


def network_seconds(hosts, size, bytes_per_second, latency):
    """A barrier, which passes round the ring once, and then concurrent all-reduces, which pass round it twice."""
    return 3 * (hosts - 1) * latency + 2 * (hosts - 1) / hosts * size / bytes_per_second


def step_seconds(hosts, options):
    size, compute, latency = options.megabytes * 1e6, options.compute_ms / 1000, options.latency_ms / 1000
    sent = network_seconds(hosts, size / 2 if options.compress else size, options.gbit * 1e9 / 8, latency=0)
    transfer = sent + 2 * size / HOST_BYTES_PER_SECOND
    hidden = 0 if options.micro_batches else (1 - 1 / BUCKETS) * min(transfer, BACKWARD_SHARE * compute)
    return compute + (5 if options.compress else 3) * (hosts - 1) * latency + transfer - hidden


def estimate(options):
    return [f"{options.compute_ms / 1000 / step_seconds(hosts, options):.0%}" for hosts in HOSTS]


def run_worker():
    """What a step costs beyond the same step without the other workers, for each size of gradient."""
    import tensorflow as tf

    import towers
    from towers.cluster.joining import alone

    towers.join_cluster()

    def seconds(weights):
        function = towers.tower_fn(lambda x: x * tf.add_n([tf.nn.l2_loss(weight) for weight in weights]), xla=False)
        x, times = tf.ones([2]), []
        for _ in range(60):
            started = time.perf_counter()
            function.gradients(x)
            times.append(time.perf_counter() - started)
        return statistics.median(times[10:])

    costs = []
    for size in CHECKED_BYTES:
        weights = [tf.Variable(tf.ones(min(size, 4 << 20) // 4)) for _ in range(math.ceil(size / (4 << 20)))]
        together = seconds(weights)
        with alone():
            costs.append(together - seconds(weights))
    print("costs", json.dumps(costs))


def measure(workers):
    command = [sys.executable, "-m", "towers", "launch", f"--workers={workers}", "--", sys.executable, __file__]
    done = subprocess.run([*command, "--work"], stdout=subprocess.PIPE, text=True, timeout=600, check=True)
    return json.loads(done.stdout.partition("[worker 0] costs ")[2].splitlines()[0])


def check():
    """Latency and bandwidth are fitted to two workers' smallest and largest gradients. The rest is predicted."""
    measured = {workers: measure(workers) for workers in CHECKED_WORKERS}
    small, _, large = measured[2]
    latency = small / network_seconds(2, CHECKED_BYTES[0], math.inf, 1)
    rate = CHECKED_BYTES[2] / (large - network_seconds(2, CHECKED_BYTES[2], math.inf, latency))
    print(f"Fitted: {latency * 1000:.2f} ms a hop, {rate * 8 / 1e9:.1f} Gbit/s.\n")
    print("| workers | gradient | measured ms | model ms |\n|---|---|---|---|")
    cores = os.cpu_count()
    for workers, costs in measured.items():
        crowding = max(1, workers / cores) / max(1, 2 / cores)  # Loopback is CPU work, and the workers share cores.
        for size, cost in zip(CHECKED_BYTES, costs, strict=True):
            model = crowding * network_seconds(workers, size, rate, latency)
            print(f"| {workers} | {size >> 10:,} KiB | {cost * 1000:.1f} | {model * 1000:.1f} |")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=102, help="the dense gradients of a step")
    parser.add_argument("--compute-ms", type=float, default=200, help="a step on one host")
    parser.add_argument("--gbit", type=float, default=10, help="what gRPC reaches between two hosts")
    parser.add_argument("--latency-ms", type=float, default=0.5, help="one hop of a collective")
    parser.add_argument("--compress", action="store_true", help="gradients are sent as float16")
    parser.add_argument("--micro-batches", action="store_true", help="nothing is sent before the last one ends")
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--work", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args(argv)
    if options.work or options.check:
        return run_worker() if options.work else check()
    for row in (["GPUs", *(str(hosts * GPUS_PER_HOST) for hosts in HOSTS)], ["efficiency", *estimate(options)]):
        print("| " + " | ".join(row) + " |")


if __name__ == "__main__":
    main()
