import pytest

from towers.check.privacy import anonymous


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('File "/home/Ann Lee/env/lib/keras/layer.py", line 3', 'File ".../layer.py", line 3'),
        ("/scratch/lab/run/x.so: no such file in /home/Ann Lee", ".../x.so: no such file in ~"),
        ("Node7.lab.example:12:34 [0] NCCL WARN on node7", "<host>:12:34 [0] NCCL WARN on <host>"),
        ("ann_cache cannot be read by ann", "<user>_cache cannot be read by <user>"),
        ("GPU-8f6b2c1a-0000-4e5f-9a1b-123456789abc at 192.0.2.7", "GPU-<uuid> at <address>"),
        ("/job:localhost/replica:0/task:0/device:GPU:1 ran dense/lstm/MatMul in 2.22.1", None),
    ],
)
def test_only_what_names_a_person_or_a_machine_is_taken_out(text, expected, monkeypatch):
    monkeypatch.setenv("HOME", "/home/Ann Lee")
    monkeypatch.setattr("getpass.getuser", lambda: "ann")
    monkeypatch.setattr("socket.gethostname", lambda: "node7.lab.example")
    assert anonymous(text) == (expected or text)
