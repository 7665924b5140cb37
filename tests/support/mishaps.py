"""Stand-ins for the checks of `towers check`, which end in each of the ways that one can. They need no TensorFlow."""

import getpass
import os
import resource
import signal
import socket
import sys
import time
from pathlib import Path


def describe():
    gpu = {"device": "/device:GPU:0", "name": "A GPU", "memory_mb": 8, "free_mb": 7}
    return {"versions": {"python": "3"}, "cards": [gpu] * 6, "why_no_gpu": None}


def check(count, api=None, variable_mode=None, **_):
    print("This must not reach the report.", flush=True)
    who = f"{getpass.getuser()} on {socket.gethostname()} in {Path.home()}/work/model.py"
    if (api, variable_mode) == ("function", "central"):
        raise ValueError(f"No luck for {who}")
    if (api, variable_mode) == ("function", "replicated"):
        print(f"Last words of {who}", file=sys.stderr, flush=True)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.kill(os.getpid(), signal.SIGSEGV)
    if (api, variable_mode) == ("tower_fn", "central"):
        time.sleep(600)
    return {"status": "ok", "figures": {"max_error": 0.0}}
