import shutil

import pytest

import towers
from tests.support.served_models import contents


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "served" / "7"
    (folder / "assets.extra").mkdir(parents=True)
    (folder / "assets.extra" / "warmup").write_text("requests")
    graph = 'meta_graphs { graph_def { node { name: "a" op: "NoOp" device: "/gpu:0" } } }'
    (folder / "saved_model.pbtxt").write_text(graph)
    return folder


def test_a_serving_folder_gets_its_next_version(model):
    assert towers.place(model.parent, model.parent / "8", clear=True).changed == 1
    assert contents(model.parent / "8")["assets.extra/warmup"] == b"requests"


def test_an_earlier_output_is_replaced_only_on_request_and_then_wholly(model, tmp_path):
    out = shutil.copytree(model, tmp_path / "out")
    (out / "stale").touch()
    with pytest.raises(towers.TowersError, match="already exists"):
        towers.place(model, out, clear=True)
    towers.place(model, out, clear=True, overwrite=True)
    assert contents(out).keys() == contents(model).keys()


@pytest.mark.parametrize("out", ["served/7", "served", "served/7/inner", "link"])
def test_the_input_is_never_the_output(model, out, tmp_path):
    (tmp_path / "link").symlink_to(model)
    before = contents(model)
    with pytest.raises(towers.TowersError, match="never changed"):
        towers.place(model, tmp_path / out, clear=True, overwrite=True)
    assert contents(model) == before


def test_overwrite_spares_a_folder_that_is_no_model(model, tmp_path):
    (tmp_path / "thesis").mkdir()
    (tmp_path / "thesis" / "draft.tex").touch()
    with pytest.raises(towers.TowersError, match="not a SavedModel folder"):
        towers.place(model, tmp_path / "thesis", clear=True, overwrite=True)
    assert (tmp_path / "thesis" / "draft.tex").exists()


def test_a_failed_write_leaves_the_earlier_output(model, tmp_path):
    out = shutil.copytree(model, tmp_path / "out")
    (model / "lost").symlink_to(tmp_path / "nowhere")
    before = contents(out)
    with pytest.raises(towers.TowersError, match=r"Cannot write .*lost"):
        towers.place(model, out, clear=True, overwrite=True)
    assert contents(out) == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "served"]
