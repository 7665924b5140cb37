"""Reads a config from YAML, a bundled name or a dict, and says what is wrong with it. Needs no TensorFlow."""

import datetime
import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import DuplicateKeyError

from towers.errors import TowersError, did_you_mean
from towers.training.config.errors import explain
from towers.training.config.schema import Config

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config

BUNDLED = Path(__file__).parents[2] / "configs"
MAX_BYTES, MAX_VALUES, MAX_DEPTH = 256 * 1024, 100_000, 32
_PATHS = {"data": ("train", "eval"), "init": ("checkpoint",)}
_FUNCTIONS = {"model": ("factory",), "data": ("factory", "preprocess"), "loss": ("factory",)}
_RIVALS = {
    "model": {"name", "factory"},
    "loss": {"name", "factory"},
    "data": {"name", "format", "factory"},
    "train": {"epochs", "steps"},
}


def load_config(source: ConfigSource, overrides: Sequence[str] = ()) -> Config:
    """The checked config, with every path absolute. Each override is `key=value`, with the value in YAML."""
    if isinstance(source, Config):
        source = source.model_dump(mode="json")
    if isinstance(source, Mapping):
        origin, name, tree = "config", "run", _plain(source, "config")
    else:
        path = _find(Path(source).expanduser())
        origin, name, tree = str(source), path.stem, read_yaml(path)
        _anchor(tree, path.absolute().parent)
    for override in overrides:
        _override(tree, override)
    _anchor(tree, Path.cwd())
    output_dir = tree.get("output_dir")
    tree["output_dir"] = _absolute(f"runs/{name}" if output_dir is None else str(output_dir), Path.cwd())
    try:
        return Config.model_validate(tree)
    except pydantic.ValidationError as error:
        raise TowersError(f"{origin}{' with --set' if overrides else ''}: {explain(error)}") from None


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise TowersError(f"{path} is larger than {MAX_BYTES // 1024} KB, the limit for a config.")
        tree = _parse(path.read_text(encoding="utf-8-sig"), str(path))
    except UnicodeDecodeError:
        raise TowersError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise TowersError(f"Cannot read {path}: {error.strerror}.") from None
    if not isinstance(tree, dict):
        raise TowersError(
            f"{path} holds no settings. It needs at least model: {{name: mlp}} and data: {{name: digits}}."
        )
    return tree


def to_yaml(config: Config) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.width = 4096
    yaml.dump(config.model_dump(mode="json"), text)
    return text.getvalue()


def _find(path: Path) -> Path:
    bundled = {file.stem: file for file in sorted(BUNDLED.glob("*.yaml"))}
    if path.exists() and not (path.is_dir() and str(path) in bundled):
        return path
    if str(path) in bundled:
        return bundled[str(path)]
    nearest = did_you_mean(str(path), bundled)
    raise TowersError(f"There is no config {path}.{nearest} Give a YAML file, or one of {', '.join(bundled)}.")


def _parse(text: str, origin: str) -> Any:
    try:
        return _plain(YAML(typ="safe", pure=True).load(text), origin)
    except DuplicateKeyError as error:
        key = str(error.problem).split('"')[1]
        raise TowersError(
            f"{origin}, line {error.problem_mark.line + 1}: the key '{key}' is repeated. Keep one."
        ) from None
    except (YAMLError, ValueError, TypeError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or " ".join(str(error).split())
        where = f"{origin}, line {mark.line + 1}" if mark else origin
        raise TowersError(
            f"{where}: this is not YAML ({problem}). Check its brackets and quotes, and use only plain spaces."
        ) from None
    except RecursionError:
        raise TowersError(f"{origin} is nested more than {MAX_DEPTH} levels deep, the limit for a config.") from None


def _plain(tree: Any, origin: str) -> Any:
    """A copy that shares nothing, so that an alias can neither loop nor multiply without bound."""
    budget = iter(range(MAX_VALUES))

    def copy(value: Any, depth: int) -> Any:
        if depth > MAX_DEPTH or next(budget, None) is None:
            raise TowersError(
                f"{origin} is past a config's limits: {MAX_DEPTH} levels deep, and {MAX_VALUES:,} values."
            )
        if isinstance(value, Mapping):
            return {key: copy(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [copy(item, depth + 1) for item in value]
        if isinstance(value, os.PathLike | datetime.date):
            return str(value)
        if not isinstance(value, str | int | float | None):
            raise TowersError(f"{origin} holds {value!r}. Use text, numbers, lists and dicts; name code as file.py:fn.")
        return value

    return copy(tree, 0)


def _override(tree: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key.strip():
        raise TowersError(f"--set {override}: write it as key=value, such as --set train.batch_size=64.")
    *sections, last = key.strip().split(".")
    for section in sections:
        if tree.get(section) is None:
            tree[section] = {}
        if not isinstance(tree := tree[section], dict):
            raise TowersError(f"--set {override}: '{section}' is a value, and has no keys.")
    is_path = last in _PATHS.get(".".join(sections), ()) or key == "output_dir"
    value = text if is_path and text not in ("", "null") else _parse(text, f"--set {override}")
    if value is not None and last in (rivals := _RIVALS.get(".".join(sections), set())):
        for rival in rivals:
            tree.pop(rival, None)
    tree[last] = value


def _anchor(tree: dict[str, Any], folder: Path) -> None:
    for table, resolve in ((_PATHS, _absolute), (_FUNCTIONS, _absolute_function)):
        for name, keys in table.items():
            if isinstance(section := tree.get(name), dict):
                section.update(
                    {key: resolve(section[key], folder) for key in keys if isinstance(section.get(key), str)}
                )
    if isinstance(metrics := tree.get("metrics"), list):
        tree["metrics"] = [_absolute_function(name, folder) if isinstance(name, str) else name for name in metrics]
    elif isinstance(metrics, str):
        tree["metrics"] = [_absolute_function(name.strip(), folder) for name in metrics.split(",")]


def _absolute(path: str, folder: Path) -> str:
    if "://" in path:
        raise TowersError(f"{path} is a URL, but a config takes paths. Copy or mount it, and give its path.")
    return path and str(folder / Path(path).expanduser())


def _absolute_function(reference: str, folder: Path) -> str:
    home, _, name = reference.rpartition(":")
    return f"{_absolute(home, folder)}:{name}" if home.endswith(".py") else reference
