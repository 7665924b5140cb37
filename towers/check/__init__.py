"""`towers check`: exactness and speed on this machine's GPUs, as a report that can be shared.

catalog.py lists the checks, running.py runs them in child processes, and report.py writes the result.
scripts/benchmark.py uses the same contenders.py, models.py and timing.py.
"""
