import pytest

from tests.support.docs import run_page


@pytest.mark.parametrize("page", ["devices.md", "rewrite.md"])
def test_the_recipes_run(page, tmp_path):
    assert run_page(page, tmp_path)["trace"].ops
