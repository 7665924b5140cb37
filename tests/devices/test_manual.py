import pytest

from tests.support.docs import run_page


@pytest.mark.parametrize("page", ["placement.md", "serving.md"])
def test_the_recipes_run(page, tmp_path):
    assert run_page(page, tmp_path)["trace"].ops


def test_the_setup_page_runs(tmp_path):
    assert len(run_page("setup.md", tmp_path)["devices"]) == 2
