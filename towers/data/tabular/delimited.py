"""CSV and TSV files. Nothing about a file is guessed: one that is laid out otherwise gets a message that says how.

Arrow reads the cells. It lets a stray quote swallow the rows after it, and does not number rows as a spreadsheet does,
so Python's strict reader goes through the file first.
"""

import array
import contextlib
import csv
import functools
import itertools
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from towers.data.tabular.sheet import MAX_TABLE_BYTES, Dialect, Sheet, is_filled, require_columns
from towers.errors import TowersError

DELIMITERS = {".csv": ",", ".tsv": "\t"}
_DELIMITER_NAMES = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_LONGEST_TITLE, _BLOCK_BYTES = 20, 32 << 20

_Row = tuple[int, list[str]]


def read_delimited(path: str, dialect: Dialect, needed: Sequence[str]) -> Sheet:
    delimiter = dialect.delimiter or DELIMITERS[Path(path).suffix.lower()]
    if not dialect.delimiter:
        _require_delimiter(path, delimiter, needed)
    with contextlib.closing(_filled_rows(path, delimiter, dialect.quotes)) as rows:
        first, header = next(rows, (0, []))
        if not header:
            raise TowersError(f"{path} is empty. Save the table again.")
        names = [name.strip() for name in header]
        if not set(needed) <= set(names):
            _require_no_title(path, rows, needed)
            require_columns(path, names, needed)
        numbers = _row_numbers(path, rows, header, first, delimiter)
    if not len(numbers):
        return Sheet(path, pa.table({}), numbers, typed=False)
    cells = _cells(path, names, delimiter, dialect.quotes)
    if cells.num_rows != len(numbers):
        raise TowersError(f"{path} can be read as {cells.num_rows} rows or as {len(numbers)}. Save it as Parquet.")
    return Sheet(path, cells, numbers, typed=False)


def _cells(path: str, names: list[str], delimiter: str, quotes: bool) -> pa.Table:
    numbered = [str(index) for index in range(len(names))]
    with pa.OSFile(path) as stream:
        cells = pyarrow.csv.read_csv(
            stream,
            pyarrow.csv.ReadOptions(use_threads=False, block_size=_BLOCK_BYTES, column_names=numbered),
            # After the first pass, only an empty row can have another number of cells.
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                quote_char='"' if quotes else False,
                newlines_in_values=quotes,
                invalid_row_handler=lambda _: "skip",
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(numbered, pa.string())),
        )
    # A spreadsheet saves the empty rows and columns that were ever touched.
    filled = list(map(is_filled, cells.columns))
    rows = functools.reduce(pc.or_, filled)
    cells = cells.rename_columns(names).select([at for at, column in enumerate(filled) if pc.any(column).as_py()])
    return (cells if pc.all(rows).as_py() else cells.filter(rows))[1:]


def _filled_rows(path: str, delimiter: str, quotes: bool) -> Generator[_Row, None, None]:
    """Each row that is not empty, with its number in a spreadsheet."""
    number, longest = 0, csv.field_size_limit(MAX_TABLE_BYTES)
    try:
        with Path(path).open(encoding="utf-8-sig", newline="") as file:
            rows = csv.reader(
                file, delimiter=delimiter, quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE, strict=True
            )
            for number, row in enumerate(rows, 1):
                if any(map(str.strip, row)):
                    yield number, row
    except csv.Error as error:
        raise TowersError(
            f"{path}, row {number + 1}: a cell opens with a quote and does not end with one ({error}). Put the whole "
            "cell in quotes and double those inside it, or, if the file quotes nothing, set data.args.quotes: false."
        ) from None
    finally:
        csv.field_size_limit(longest)


def _row_numbers(path: str, rows: Iterator[_Row], header: list[str], first: int, delimiter: str) -> np.ndarray:
    """The numbers of the `rows` below the header. Raises for a row that has another number of cells."""
    numbers = array.array("q")
    for number, row in rows:
        if len(row) != len(header):
            raise TowersError(
                f"{path}, row {number} has {len(row)} cell{'s' * (len(row) > 1)}, but the header, row {first}, has "
                f"{len(header)}. Delete any title or note, give each row one cell for each column, and put a cell "
                f"that holds {delimiter!r} in quotes."
            )
        if row == header and len(header) > 1 and not all(name.strip().isdecimal() for name in header):
            raise TowersError(f"{path}, row {number} repeats the header, as when two files are joined. Delete it.")
        numbers.append(number)
    return np.asarray(numbers)


def _require_delimiter(path: str, delimiter: str, needed: Sequence[str]) -> None:
    with Path(path).open(encoding="utf-8-sig") as file:
        header = next(filter(None, map(str.strip, file)), "")
    if delimiter in header or header.strip('"') in needed:
        return
    for other in (other for other in _DELIMITER_NAMES if other in header):
        shown = other.replace("\t", r"\t")
        raise TowersError(
            f"{path}: the first row is read as one cell, as it has {_DELIMITER_NAMES[other]} and no {delimiter!r}. "
            f'If those separate the cells, set data.args.delimiter: "{shown}". If the row is a title, delete it.'
        )


def _require_no_title(path: str, rows: Iterator[_Row], needed: Sequence[str]) -> None:
    for number, row in itertools.islice(rows, _LONGEST_TITLE):
        if set(needed) <= set(map(str.strip, row)):
            raise TowersError(f"{path} has its header in row {number}, below a title. Delete the rows above it.")
