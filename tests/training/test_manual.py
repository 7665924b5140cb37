import pytest

from tests.support.docs import ROOT, run_page
from towers.training.config.schema import Config

PAGES = ["training.md", "config.md", "fine-tuning.md", "checkpoints.md", "memory.md"]


@pytest.mark.quick(1)
@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(tmp_path, page):
    run_page(page, tmp_path)


def test_every_setting_is_described():
    page = (ROOT / "docs/config.md").read_text(encoding="utf-8")
    for section, field in Config.model_fields.items():
        for key in getattr(field.annotation, "model_fields", [section]):
            assert f"`{key}`" in page, f"{section}.{key}"
