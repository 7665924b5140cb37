"""Workarounds for KerasHub, some of whose layers leave arguments out of the config from which they are loaded again."""

import contextlib
import functools
import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
from keras.src.backend.common import global_state

_LLAMA_TOKENIZER = "Llama3Tokenizer"


def complete_configs(root: Any) -> None:
    """Makes the `get_config` of a KerasHub task or preprocessor, and of its parts, give the arguments that it forgets.

    Otherwise a Llama that is saved and loaded has Llama 3's start and end tokens, and no tied embeddings.
    """
    if type(root).__name__ == _LLAMA_TOKENIZER:
        _add_required_tokens(root)
    if forgotten := _forgotten_arguments(root):
        incomplete = root.get_config
        root.get_config = functools.wraps(incomplete)(lambda: incomplete() | forgotten)
    for name in ("backbone", "preprocessor", "tokenizer", "image_converter"):
        if isinstance(part := getattr(root, name, None), keras.Layer):
            complete_configs(part)


def _add_required_tokens(tokenizer: Any) -> None:
    """A Llama tokenizer's other special tokens must be a set, which no config can hold.

    So a loaded one has the default set, and fails unless that is in its vocabulary. No text is ever split into the
    tokens that are added here. Its own stay whole, since they are among its `unsplittable_tokens`.
    """
    for token in sorted(inspect.signature(type(tokenizer).__init__).parameters["misc_special_tokens"].default):
        if token not in tokenizer.vocabulary:
            tokenizer.vocabulary[token] = max(tokenizer.vocabulary.values()) + 1


def _forgotten_arguments(layer: Any) -> dict[str, Any]:
    """The arguments that the layer keeps as attributes of the same name, and that are not the default."""
    config = layer.get_config()
    if type(layer).__name__ == _LLAMA_TOKENIZER and "eos_token" not in config:
        return {"bos_token": layer.start_token, "eos_token": layer.end_token}
    return {
        name: value
        for name, parameter in inspect.signature(type(layer).__init__).parameters.items()
        if name not in config
        and isinstance(value := getattr(layer, name, None), bool | int | float | str)
        and value != parameter.default
    }


def lacks_special_tokens(preset: Path) -> bool:
    """Whether a preset's folder was saved without `complete_configs`, and has lost its start and end tokens."""
    if not (file := preset / "tokenizer.json").is_file():
        return False
    stored = json.loads(file.read_bytes())
    return stored["class_name"] == _LLAMA_TOKENIZER and "eos_token" not in stored["config"]


@contextlib.contextmanager
def without_weights() -> Iterator[None]:
    """Variables that are made inside get no values, and so take no memory. A `StatelessScope` can lend them some."""
    before = global_state.get_global_attribute("uninitialized_variables")
    global_state.set_global_attribute("uninitialized_variables", [])
    try:
        with keras.StatelessScope(initialize_variables=False):
            yield
    finally:  # The next StatelessScope to end would fill them.
        global_state.set_global_attribute("uninitialized_variables", before)
