"""Runs the sbatch script of docs/launching.md on a real Slurm of one node. About five minutes.

apt-get install slurmctld slurmd munge
python scripts/drills/slurm.py          # as root

Slurm gets network and process namespaces of its own. So it has only loopback, and nothing outlives the drill.
"""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.support.docs import ROOT
from tests.support.runs import config, tensors
from towers.cluster.layout import read_layout
from towers.cluster.node_gpus import own_gpus

PAGE = (ROOT / "docs/launching.md").read_text(encoding="utf-8")
ONE_NODE = "--nodes=1", "--ntasks-per-node=2", "--cpus-per-task=16"
DEADLINE_S, STEPS = 300, 600
# With only 127.0.0.1, glibc may resolve no IPv4 name. The shell stays, as the parent of Slurm's orphans.
IN_NAMESPACES = 'hostname localhost && ip link set lo up && ip address add 127.0.0.2/8 dev lo && "$@"; exit'
SLURM_CONF = """
ClusterName=drill
SlurmctldHost=localhost(127.0.0.1)
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
KillOnBadExit=1
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=32 Gres=gpu:8
PartitionName=all Nodes=ALL Default=YES
"""
FACTORIES = '''
import os, time
import keras, numpy as np, tensorflow as tf
from keras import layers


def model():
    hidden = [layers.Dense(8, use_bias=False), layers.BatchNormalization(), layers.Dropout(0.2)]
    return keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(3)])


def data(split):
    """Slow while the file `slow` is there, so that the drill can catch the run in its middle."""

    def examples():
        for example in np.random.default_rng(0).normal(size=(80, 4)).astype("float32"):
            time.sleep(0.04 * os.path.exists("slow"))
            yield example, example[:3].argmax()

    specs = tf.TensorSpec([4]), tf.TensorSpec([], tf.int64)
    return tf.data.Dataset.from_generator(examples, output_signature=specs)
'''


def run(*command):
    return subprocess.check_output(command, text=True, timeout=DEADLINE_S).strip()


def wait_until(condition, what):
    deadline = time.monotonic() + DEADLINE_S
    while not condition():
        assert time.monotonic() < deadline, f"Gave up waiting for {what}."
        time.sleep(0.2)


@contextlib.contextmanager
def slurm(folder):
    """Like some sites, it kills a job step if one task fails. Its GPUs are terminals: any device file will do."""
    folder.chmod(0o755)
    for index in range(8):
        (folder / f"gpu{index}").symlink_to(os.ttyname(os.openpty()[1]))
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-7]\n")
    (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder))
    os.environ |= {"SLURM_CONF": f"{folder}/slurm.conf", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    run("mungekey", "--create", f"--keyfile={folder}/munge.key")
    files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
    munged = ["munged", "--foreground", *(f"--{flag}={folder}/munge.{name}" for flag, name in files.items())]
    with contextlib.ExitStack() as stack:
        for command in (munged, ["slurmctld", "-D"], ["slurmd", "-D"]):
            log = stack.enter_context((folder / f"{command[0]}.log").open("w"))
            stack.callback(stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log)).terminate)
            wait_until((folder / "munge.socket").exists, "munged")
        wait_until(lambda: run("sinfo", "--noheader", "--format=%T") == "idle", "the node")
        yield


class Submitted:
    """The manual's script, with one node in place of its four."""

    def __init__(self, folder, is_slow):
        self.folder = folder
        folder.mkdir()
        if is_slow:
            (folder / "slow").touch()
        factories = {name: {"factory": f"factories.py:{name}"} for name in ("model", "data")}
        settings = config("run", train={"steps": STEPS, "checkpoint_every": STEPS}, **factories)
        (folder / "job.yaml").write_text(json.dumps(settings))
        (folder / "factories.py").write_text(FACTORIES)
        (folder / "job.sh").write_text(re.search(r"^```sh\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)[1])
        self.id = run("sbatch", "--parsable", f"--chdir={folder}", *ONE_NODE, str(folder / "job.sh"))

    def __getitem__(self, field):
        return re.search(rf"\b{field}=(\S+)", run("scontrol", "show", "job", self.id))[1]

    def wait_until(self, condition, what):
        def holds():
            has_ended = self["JobState"] in ("COMPLETED", "FAILED", "TIMEOUT", "CANCELLED")
            found = condition()
            assert found or not has_ended, (self.folder / f"slurm-{self.id}.out").read_text()
            return found

        wait_until(holds, what)

    def wait_for_step(self, step):
        log = self.folder / "run/metrics.jsonl"
        self.wait_until(lambda: log.exists() and log.read_text().count("\n") >= step, f"step {step}")

    def step_of_restart(self, number):
        """The step of the checkpoint that this restart resumes from. Only a signal can have caused that checkpoint."""
        self.wait_until(lambda: (self["Restarts"], self["JobState"]) == (str(number), "PENDING"), "the requeue")
        return int(tensors(self.folder / "run")["global_step"])

    def weights(self):
        self.wait_until(lambda: self["JobState"] == "COMPLETED", "the job's end")
        return tensors(self.folder / "run")


def gpu_assignment(folder):
    """For each row of the manual's table, checks which GPUs each task takes in the environment that Slurm gives it."""
    rows = re.findall(r"^\| `(--ntasks.*)` \| (\d+) \|$", PAGE, re.MULTILINE)
    assert rows
    dump = [sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"]
    for row, (flags, count) in enumerate(rows):
        run("srun", "--nodes=1", f"--output={folder}/environ.{row}.%t", *shlex.split(flags), *dump)
        used = []
        for environ in (json.loads(path.read_text()) for path in folder.glob(f"environ.{row}.*")):
            visible = environ["CUDA_VISIBLE_DEVICES"].split(",")
            used.append([visible[at] for at in own_gpus(read_layout(environ), len(visible), environ)])
        assert set(map(len, used)) == {int(count)} and len(set().union(*used)) == len(used) * int(count), used
        print(f"{flags}: {sorted(used)}", flush=True)


def requeues(folder):
    wanted = Submitted(folder / "uninterrupted", is_slow=False).weights()
    job = Submitted(folder / "requeued", is_slow=True)
    job.wait_for_step(10)
    run("scontrol", "requeue", job.id)
    first = job.step_of_restart(1)
    job.wait_for_step(first + 10)
    run("scontrol", "update", f"JobId={job.id}", "TimeLimit=2")  # The script's signal is then due.
    second = job.step_of_restart(2)
    run("scontrol", "update", f"JobId={job.id}", "TimeLimit=240")
    (job.folder / "slow").unlink()
    found = job.weights()
    assert 0 < first < second < STEPS == found["global_step"] and found.keys() == wanted.keys()
    for name in wanted:
        np.testing.assert_array_equal(found[name], wanted[name], err_msg=name)
    print(f"Requeued at steps {first} and {second} of {STEPS}, and equal to an uninterrupted run, bit for bit.")


if __name__ == "__main__":
    if os.geteuid() or not all(map(shutil.which, ("slurmctld", "slurmd", "munged", "unshare", "ip"))):
        sys.exit(f"This needs root, Slurm, munge, unshare and ip.\n\n{__doc__}")
    if sys.argv[1:] != ["--inside"]:
        apart = ["unshare", "--net", "--uts", "--pid", "--kill-child", "--mount-proc"]
        os.execvp(apart[0], [*apart, "sh", "-c", IN_NAMESPACES, "sh", sys.executable, __file__, "--inside"])
    with tempfile.TemporaryDirectory() as temporary, slurm(Path(temporary)):
        print(run("sinfo", "--version"), flush=True)
        gpu_assignment(Path(temporary))
        requeues(Path(temporary))
