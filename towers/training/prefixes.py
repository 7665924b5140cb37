"""Choosing variables by the start of their names."""

from collections.abc import Collection, Iterable

from towers.errors import TowersError, did_you_mean


def matching(key: str, prefixes: Iterable[str], names: Collection[str]) -> list[str]:
    """The names that start with a prefix, in their own order. A prefix may leave out the model's name."""
    chosen: set[str] = set()
    for prefix in prefixes:
        found = [name for name in names if name.startswith(prefix)]
        found = found or [name for name in names if name.partition("/")[2].startswith(prefix)]
        if not found:
            scopes = dict.fromkeys("/".join(name.split("/")[: max(prefix.count("/") + 1, 1)]) for name in names)
            raise TowersError(
                f"{key}: the prefix '{prefix}' matches no variable.{did_you_mean(prefix, scopes)} "
                f"The names start with {listed(scopes)}."
            )
        chosen.update(found)
    return [name for name in names if name in chosen]


def listed(names: Iterable[str], limit: int = 8) -> str:
    names = list(names)
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")
