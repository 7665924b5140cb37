import pytest

from tests.support.docs import run_page
from towers.devices import configure


@pytest.mark.parametrize("page", ["devices.md", "rewrite.md"])
def test_the_recipes_run(page, tmp_path, monkeypatch):
    monkeypatch.setattr(configure, "_configured", [])
    assert run_page(page, tmp_path)["trace"].ops
