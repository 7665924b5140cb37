"""The examples at small size, on uneven shards, and the page that ports a tower script."""

import runpy

import numpy as np

from tests.support.docs import ROOT, run_page
from tests.support.reference import assert_close, cpus


def run_example(name, **arguments):
    return runpy.run_path(str(ROOT / "examples" / name))["main"](cpus(2), batch_size=31, xla=False, **arguments)


def test_the_contrastive_encoder_learns_to_match_views():
    assert run_example("contrastive.py", steps=100)["accuracy"] > 0.8


def test_the_gan_moves_to_the_data(caplog):
    report = run_example("gan.py", steps=100)
    assert report["distance"] < report["first_distance"] / 3
    assert "runs on shards" not in caplog.text


def test_the_vae_learns_the_plane(capsys):
    report = run_example("vae.py", epochs=4)
    assert report["error"] < report["first_error"] / 3
    assert "ok=True" in capsys.readouterr().out


def test_the_language_model_learns_to_count():
    report = run_example("language_model.py", steps=100, rows=10_000)
    assert report["max_error"] < 1e-4
    assert report["perplexity"] < 1.5


def test_a_ported_script_ends_with_the_same_weights(tmp_path):
    page = run_page("porting.md", tmp_path)
    assert np.abs(page["before"]["bias:0"]).max() > 0.01
    for ported in (page["after"], page["direct"]):
        assert ported.keys() == page["before"].keys()
        assert_close(ported, page["before"])
