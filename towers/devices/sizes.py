"""Sizes of memory, as people write them. Needs no TensorFlow."""

import re

from towers.errors import TowersError

_SIZE = re.compile(r"\s*(\d{1,15}(?:\.\d+)?)\s*([KMGT])(?:i?B)?\s*", re.IGNORECASE)


def size(number: int) -> str:
    power = min((max(number, 1).bit_length() - 1) // 10, 4)
    return f"{number / 1024**power:,.1f} {' KMGT'[power]}iB" if power else f"{number} B"


def bytes_in(memory: int | str) -> int:
    """GPUs are sold in binary units under decimal names, so 16GB is 16GiB."""
    if isinstance(memory, int) and memory > 0:
        return memory
    if not (match := _SIZE.fullmatch(str(memory))):
        raise TowersError(f"{memory!r} is not a memory size. Write it with its unit, like 16GiB or 512MiB.")
    return int(float(match[1]) * 1024 ** (1 + "KMGT".index(match[2].upper())))
