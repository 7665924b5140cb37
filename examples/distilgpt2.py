"""Fine-tunes DistilGPT2 from KerasHub, FSDP-style, so that no one GPU holds the model.

    pip install ".[hub]"
    python examples/distilgpt2.py

Its weights take 313 MiB, and Adam's slots twice that. Each weight and its slots live on one of the towers' devices, and
a tower fetches a layer only while it works on it. The loss is that of one device.
"""

import keras
import keras_hub

import towers

PRESET = "hf://distilbert/distilgpt2"
TEXTS = [
    "A tower is one device's run of the model.",
    "Each tower gets a shard of the batch.",
    "The gradients of all towers become one update.",
    "A weight stays on its home card.",
    "A tower fetches a layer just before it needs it.",
    "Checkpoints are the same in every mode.",
]


def load(length: int = 16) -> keras.Model:
    model = keras_hub.models.GPT2CausalLM.from_preset(PRESET)
    model.preprocessor.sequence_length = length
    model.compile(keras.optimizers.Adam(5e-5), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def main(devices: list[str] | None = None, epochs: int = 5, **options) -> list[float]:
    devices = devices or towers.configure_devices(count=4, virtual=True)
    keras.utils.set_random_seed(0)
    with towers.pin_variables(devices):
        model = load()
    towers.parallelize(model, devices, variable_mode="sharded", **options)
    return model.fit(TEXTS, batch_size=len(TEXTS), epochs=epochs, shuffle=False, verbose=2).history["loss"]


if __name__ == "__main__":
    main()
