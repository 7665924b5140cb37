"""Complete models under `towers.function`: they train as on one device, and their work is really spread."""

import logging

import keras
import pytest
from keras import layers

from tests.support.function_models import MODELS, classifying, tolerance_of
from tests.support.twins import integers, normal, same_as_tf_function, training

QUICK = {
    False: ("convolutional", "transformer", "recurrent", "contrastive", "strings"),
    True: ("convolutional", "transformer", "contrastive"),
}


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    ("name", "is_open"),
    [
        pytest.param(name, is_open, marks=[pytest.mark.slow] * (name not in QUICK[is_open]))
        for name in MODELS
        for is_open in (False, True)
    ],
)
def test_a_model_trains_as_on_one_device_dropout_included(name, is_open, caplog):
    mode, sizes = ("replicated", [7, 2, 4]) if is_open else ("central", [8] * 3)
    make, loss, batch = MODELS[name]
    batches = [batch(size, seed) for seed, size in enumerate(sizes)]
    step = same_as_tf_function(
        lambda: training(make(), loss), batches, is_open=is_open, variable_mode=mode, tolerance=tolerance_of(name)
    )
    assert "of the arithmetic" not in caplog.text
    if not is_open:
        assert step.report(*batches[0]).share >= 0.95


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_an_open_trace_of_a_model_gets_steps_with_fixed_shapes(name, caplog):
    make, loss, batch = MODELS[name]
    batches = [batch(size, seed) for seed, size in enumerate([7, 4, 7])]
    with caplog.at_level(logging.INFO, "absl"):
        step = same_as_tf_function(
            lambda: training(make(), loss), batches, has_signature=True, tolerance=tolerance_of(name)
        )
    assert "keeps its lengths open" not in caplog.text
    assert step.report(*batches[0]).share >= 0.95


@pytest.mark.parametrize("is_open", [False, True])
def test_dilated_convolutions_need_no_all_gather(is_open):
    def make():
        images = [layers.Conv2D(2, 2, dilation_rate=(2, 3), padding="same"), layers.Reshape((-1, 2))]
        sequences = [layers.Conv1D(2, 3, dilation_rate=4, padding="causal"), layers.GlobalMaxPooling1D()]
        return training(keras.Sequential([keras.Input((None, 5, 1)), *images, *sequences]), classifying)

    batches = [(normal(size, size, 5, 1), integers(2, size)) for size in ([7, 4] if is_open else [7, 7])]
    step = same_as_tf_function(make, batches, is_open=is_open)
    assert step.report(*batches[0]).joins == ()
