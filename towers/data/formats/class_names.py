"""The names of classes, and the labels.txt that holds them."""

import re
from pathlib import Path

from towers.errors import TowersError

MAX_CLASSES, MAX_LABELS_BYTES = 1_000_000, 64 << 20
_NUMBER_THEM = "Write every class as NUMBER:NAME on one line, such as 0:daisy."


def require_one_line(name: str, origin: str) -> str:
    """An export's labels.txt has a line for each class, so a name of two lines would shift all those after it."""
    if name.splitlines() != [name]:
        raise TowersError(f"{origin}: the class's name {name!r} holds a line break. Rename it.")
    return name


def read_labels(file: Path) -> tuple[str, ...]:
    """Each line is `0:daisy`, as slim's converters write it, or else each is just a name. `# ` begins a comment."""
    lines = [(f"{file}, line {at}", line.strip()) for at, line in enumerate(_text(file).rstrip().split("\n"), 1)]
    if any(re.match(r"\d+\s*:", line) for _, line in lines):
        return _numbered([(where, line) for where, line in lines if line and not line.startswith("#")])
    return _listed([(where, line) for where, line in lines if not line.startswith("# ")]) if lines[-1][1] else ()


def _text(file: Path) -> str:
    try:
        if file.stat().st_size > MAX_LABELS_BYTES:
            raise TowersError(f"{file} is larger than {MAX_LABELS_BYTES >> 20} MB, the limit for the names of classes.")
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise TowersError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise TowersError(f"Cannot read {file}: {error.strerror}.") from None


def _listed(lines: list[tuple[str, str]]) -> tuple[str, ...]:
    for where, line in lines:
        if not line or line.startswith("#"):
            raise TowersError(
                f"{where}: {repr(line) if line else 'an empty line'} may or may not stand for a class, so the later "
                f"names could be off by one. Remove it, or number the classes. {_NUMBER_THEM}"
            )
    return tuple(require_one_line(line, where) for where, line in lines)


def _numbered(lines: list[tuple[str, str]]) -> tuple[str, ...]:
    names: dict[int, str] = {}
    for where, line in lines:
        digits, _, name = (part.strip() for part in line.partition(":"))
        if not digits.isdecimal() or not name:
            raise TowersError(f"{where}: {line[:80]!r} lacks a number or a name. {_NUMBER_THEM}")
        if len(digits) > 20 or (number := int(digits)) >= MAX_CLASSES:
            raise TowersError(
                f"{where}: {digits[:20]} is past the limit of {MAX_CLASSES:,} classes. Number them from 0."
            )
        if names.setdefault(number, require_one_line(name, where)) != name:
            raise TowersError(f"{where}: class {number} is both {names[number]!r} and {name!r}. Keep one.")
    return tuple(names.get(number, str(number)) for number in range(max(names) + 1))
