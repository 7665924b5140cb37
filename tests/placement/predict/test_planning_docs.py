import pytest

from tests.support.docs import run_page


@pytest.mark.parametrize("page", ["inspect.md", "plan.md"])
def test_the_page_runs(page, tmp_path):
    run_page(page, tmp_path)
