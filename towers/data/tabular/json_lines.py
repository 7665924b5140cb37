"""JSON lines. Arrow reads the cells, after Python's reader has checked each line.

Arrow does not say which line is not JSON, and its older versions crash on one that is nested deeply.
"""

import array
import json
import re
from pathlib import Path
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.json

from towers.data.tabular.sheet import Sheet
from towers.errors import TowersError

_FIX = "Put one JSON object on each line, with one type of value in each column."
_BLOCK_BYTES = 4 << 20


def read_json_lines(path: str) -> Sheet:
    numbers = _line_numbers(path)
    try:
        cells = _cells(path, None)
    except pa.ArrowInvalid as error:
        if not (found := re.search(r"Column\(/(.*?)(?:/\[\])*\) (.*) in row (\d+)", str(error))):
            raise
        raise TowersError(f"{path}, row {numbers[int(found[3])]}, column '{found[1]}' {found[2]}. {_FIX}") from None
    # Arrow takes text that looks like a date for one.
    as_text = {pa.timestamp("s"): pa.string(), pa.list_(pa.timestamp("s")): pa.list_(pa.string())}
    schema = pa.schema([(field.name, as_text.get(field.type, field.type)) for field in cells.schema])
    return Sheet(path, cells if schema == cells.schema else _cells(path, schema), numbers, typed=True)


def _cells(path: str, schema: pa.Schema | None) -> pa.Table:
    def read(block_size: int) -> pa.Table:
        options = pyarrow.json.ReadOptions(use_threads=False, block_size=block_size)
        with pa.OSFile(path) as stream:
            return pyarrow.json.read_json(stream, options, pyarrow.json.ParseOptions(explicit_schema=schema))

    try:
        return read(_BLOCK_BYTES)
    except pa.ArrowException:  # A line must fit into a block, and an error counts rows from the start of its block.
        return read(Path(path).stat().st_size + 1)


def _line_numbers(path: str) -> np.ndarray:
    """The numbers of the lines that are not empty."""
    numbers, decode = array.array("q"), json.JSONDecoder(parse_constant=_refuse_constant).decode
    with Path(path).open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            if line.isspace():
                continue
            try:
                if not isinstance(decode(line), dict):
                    raise ValueError("it is no object")
            except (ValueError, RecursionError) as error:
                cause = "it is nested too deeply" if isinstance(error, RecursionError) else getattr(error, "msg", error)
                raise TowersError(f"{path}, row {number} cannot be read as JSON ({cause}). {_FIX}") from None
            numbers.append(number)
    return np.asarray(numbers)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is no number")
