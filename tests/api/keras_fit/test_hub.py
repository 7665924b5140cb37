"""Pretrained KerasHub models through `parallelize`. They need the `hub` extra: `pytest -m hub`."""

import runpy

import keras
import numpy as np
import pytest

import towers
from tests.support.docs import ROOT
from tests.support.presets import require_hub
from tests.support.reference import assert_close, cpus

pytestmark = pytest.mark.hub
MODEL, RESNET = "distilbert/distilbert-base-uncased", "timm/resnet18.a1_in1k"
TEXTS = ["A fine film.", "Dull, and far too long for what it has to say.", "No.", "I would see it again.", "Why?"]
LABELS = np.array([1, 0, 0, 1, 0])


@pytest.mark.slow
def test_verify_passes_on_a_pretrained_resnet():
    import keras_hub

    require_hub(RESNET)
    keras.utils.set_random_seed(0)
    model = keras_hub.models.ImageClassifier.from_preset(f"hf://{RESNET}", num_classes=3, preprocessor=None)
    model.compile(keras.optimizers.SGD(0.01), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    images = np.random.default_rng(0).normal(size=(7, 64, 64, 3)).astype("float32")
    found = towers.verify(towers.parallelize(model, cpus(2), xla=False), images, np.arange(7) % 3)
    assert found.ok, found


@pytest.mark.slow
def test_distilbert_has_plain_kerass_losses_and_weights_with_dropout_on():
    import keras_hub

    require_hub(MODEL)

    def trained(wrap):
        keras.utils.set_random_seed(0)
        model = keras_hub.models.TextClassifier.from_preset(f"hf://{MODEL}", num_classes=2)
        model.preprocessor.sequence_length = 16
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        wrap(model).compile(keras.optimizers.SGD(0.01), loss, jit_compile=False)
        before = model.evaluate(TEXTS, LABELS, batch_size=5, verbose=0)
        history = model.fit(TEXTS, LABELS, batch_size=5, epochs=3, shuffle=False, verbose=0).history
        return before, history, model.predict(TEXTS, verbose=0), model.get_weights()

    actual, expected = (
        trained(lambda model: towers.parallelize(model, cpus(2), xla=False)),
        trained(lambda model: model),
    )
    print("losses:", actual[1]["loss"], expected[1]["loss"])
    assert_close(actual, expected, 1e-4)


@pytest.mark.slow
def test_the_sharded_distilgpt2_example_has_plain_kerass_losses():
    require_hub("distilbert/distilgpt2")
    example = runpy.run_path(str(ROOT / "examples/distilgpt2.py"))
    losses = example["main"](cpus(2), epochs=3, xla=False)
    keras.utils.set_random_seed(0)
    texts = example["TEXTS"]
    plain = example["load"]().fit(texts, batch_size=len(texts), epochs=3, shuffle=False, verbose=0).history["loss"]
    print("losses:", losses, plain)
    assert losses[-1] < losses[0]
    assert_close(losses, plain, 1e-3)
