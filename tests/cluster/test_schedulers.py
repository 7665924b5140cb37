"""The script and the manifests of docs/launching.md. scripts/drills/slurm.py runs the script on Slurm itself."""

import json
import os
import re
import subprocess

import pytest
from ruamel.yaml import YAML

from tests.support.docs import ROOT
from tests.support.runs import config
from towers import cli
from towers.cluster.layout import read_layout
from towers.errors import RESUMABLE

PAGE = (ROOT / "docs/launching.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```$", PAGE, re.MULTILINE | re.DOTALL)


def manifest(kind):
    """The objects of the block that has this kind, by their kinds."""
    found = ({item["kind"]: item for item in YAML(typ="safe").load_all(block)} for block in blocks("yaml"))
    return next(objects for objects in found if kind in objects)


def assert_fenced(policy, labels):
    [rule] = policy["spec"]["ingress"]
    assert (
        [policy["spec"]["podSelector"]] == [peer["podSelector"] for peer in rule["from"]] == [{"matchLabels": labels}]
    )


def test_the_tf_config_is_read():
    [text] = blocks("json")
    assert read_layout({"TF_CONFIG": text}).jobs == json.loads(text)["cluster"]


@pytest.mark.parametrize("status", [0, 1, 2, RESUMABLE])
def test_the_sbatch_script_requeues_a_stopped_run_only(status):
    [script] = blocks("sh")
    stand_ins = f'srun() {{ return {status}; }}; scontrol() {{ echo "$@"; }}\n'
    environ = os.environ | {"SLURM_JOB_ID": "7"}
    done = subprocess.run(["bash", "-c", stand_ins + script], env=environ, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (status, "requeue 7\n" * (status == RESUMABLE))


def test_each_pod_of_the_job_finds_its_place():
    objects = manifest("Job")
    name, job = objects["Job"]["metadata"]["name"], objects["Job"]["spec"]
    pod = job["template"]["spec"]
    [text] = (entry["value"] for entry in pod["containers"][0]["env"] if entry["name"] == "TF_CONFIG")
    assert pod["subdomain"] == objects["Service"]["metadata"]["name"] and job["parallelism"] == job["completions"]
    for index in range(job["completions"]):
        layout = read_layout({"TF_CONFIG": text.replace("$(INDEX)", str(index))})
        assert (len(layout.tasks), layout.own.endpoint[0]) == (job["completions"], f"{name}-{index}.{pod['subdomain']}")
    assert_fenced(objects["NetworkPolicy"], {"job-name": name})


def test_the_tfjob_is_restarted_and_its_command_trains(tmp_path, monkeypatch):
    objects = manifest("TFJob")
    name, replicas = objects["TFJob"]["metadata"]["name"], objects["TFJob"]["spec"]["tfReplicaSpecs"]
    assert_fenced(objects["NetworkPolicy"], {"training.kubeflow.org/job-name": name})
    counts = {kind.lower(): spec["replicas"] for kind, spec in replicas.items()}
    cluster = {job: [f"{name}-{job}-{n}.default.svc:2222" for n in range(count)] for job, count in counts.items()}
    as_the_operator_writes = {"cluster": cluster, "task": {"type": "worker", "index": 1}, "environment": "cloud"}
    assert (
        read_layout({"TF_CONFIG": json.dumps(as_the_operator_writes)}).own.endpoint[0] == "train-worker-1.default.svc"
    )

    [spec] = replicas.values()
    [container] = spec["template"]["spec"]["containers"]
    assert (spec["restartPolicy"], container["name"], container["command"][0]) == ("OnFailure", "tensorflow", "towers")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.yaml").write_text(json.dumps(config("run", train={"steps": 1})))
    assert cli.main(container["command"][1:]) == 0
