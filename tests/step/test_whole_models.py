"""Whole models under `towers.function`: they train as on one device, and their work is really spread."""

import pytest

from tests.support.twins import same_as_tf_function, training
from tests.support.whole_models import MODELS


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("mode", "sizes", "is_open"), [("central", [8] * 3, False), ("replicated", [7, 2, 4], True)])
def test_a_model_trains_as_on_one_device_dropout_included(name, mode, sizes, is_open, caplog):
    make, loss, batch = MODELS[name]
    batches = [batch(size, seed) for seed, size in enumerate(sizes)]
    step = same_as_tf_function(lambda: training(make(), loss), batches, is_open=is_open, variable_mode=mode)
    assert "of the arithmetic" not in caplog.text
    if not is_open:
        assert step.report(*batches[0]).share >= 0.95
