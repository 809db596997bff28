"""CSV as spreadsheets, pandas and loggers save it."""

from __future__ import annotations

import csv
import functools
import io
import itertools
import json
import math
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError

# The separator, the width and the header are taken from this many rows.
_FIRST_ROWS = 50
_SUMMARY = re.compile(r"((grand )?totals?|sum|mean):?", re.IGNORECASE)
# A decimal mark, and a number that has it. Other marks may group the thousands.
_SPELLINGS = [
    (mark, re.compile(rf"[-+]?(?:{whole}(?:\{mark}\d*)?|\{mark}\d+)(?:[eE][-+]?\d+)?"))
    for mark, other in (".,", ",.")
    for whole in [rf"(?:\d+|[1-9]\d{{0,2}}(?:[{other}'\u2019\s]\d{{3}})+)"]
]


class Table:
    """The rows under any title and header. Columns count from 0, and from 1 in messages."""

    def __init__(self, path: Path, note: Callable[[str], None], decimal: str | None = None) -> None:
        self._path, self._decimal = path, decimal
        content = path.read_bytes()
        self._text = content.decode(json.detect_encoding(content), "replace")
        self._separator = _separator(self._text)
        head = list(itertools.islice(self._rows(), _FIRST_ROWS))
        width = max(statistics.multimode(len(row) for _, row in head), default=0)
        self._header: list[str] = []
        for line, row in head:
            numbers = list(filter(_is_number, row))
            if _counts_up(numbers) and not self._header and line < head[-1][0]:
                note("a first row of 0, 1, 2 and so on is taken as a header, as pandas writes it")
                self._header = row
            elif not numbers:
                is_title = len(row) < width or (_is_comment(row) and len(row) > width)
                self._header = self._header or ([] if is_title else row)
            elif not (_is_comment(row) or (len(row) < width and not _is_number(row[0]))):
                self._first_line = line
                break
        else:
            raise InputError(f"{path} holds no rows of numbers")
        self._width = len(self._header) or width
        self._names = [name.removeprefix("# ").casefold() for name in self._header]

    @property
    def columns(self) -> list[int]:
        """Without an empty margin, or a first column with no name, such as pandas' index."""
        first = self._header or next(self._body())[1]
        leading = next(n for n, cell in enumerate(first) if cell)
        is_margin = self._header or not any(any(row[:leading]) for _, row in self._body())
        return list(range(leading if is_margin else 0, self._width))

    def has(self, name: str) -> bool:
        is_position = name.isdecimal() and 0 < int(name) <= self._width
        return is_position or name.casefold() in self._names

    def column(self, name: str) -> int:
        """By its name in any letter case, or by its number."""
        if not self.has(name):
            shown = ", ".join(self._header[:12]) + ", ..." * (self._width > 12)
            has = f"Its header has {shown}." if self._header else "It has no header."
            raise InputError(f"{self._path} has no column {name!r}", has)
        if self._names.count(folded := name.casefold()) > 1:
            raise InputError(f"{self._path} has several columns {name!r}", "Give a number from 1.")
        return self._names.index(folded) if folded in self._names else int(name) - 1

    def texts(self, column: int) -> Array:
        texts = np.array([row[column] for _, row in self._body()])
        if (is_empty := texts == "").any():
            raise InputError(f"{self._first(is_empty[:, None], [column])[0]} holds nothing")
        return texts

    def remarks(self) -> list[int]:
        """The named columns that hold no number at all."""
        found = list(range(len(self._header)))
        for _, row in self._body():
            if not (found := [n for n in found if not _is_number(row[n])]):
                break
        return found

    def numbers(self, columns: Sequence[int]) -> Array:
        """[rows, columns], under the one decimal mark that suits them all."""
        if not columns:
            raise InputError(f"no column of {self._path} is left for the input")
        cells = (row[n] for _, row in self._body() for n in columns)
        both = np.fromiter(map(_values, cells), np.dtype((float, 2))).reshape(-1, len(columns), 2)
        point, comma = both[..., 0], both[..., 1]
        if self._decimal is not None:
            chosen = point if self._decimal == "point" else comma
        else:
            chosen = min(point, comma, key=lambda each: np.isnan(each).sum())
        if np.isnan(chosen).any():
            place, cell = self._first(np.isnan(chosen), columns)
            raise InputError(
                f"{place} holds {repr(cell[:40]) if cell else 'nothing'}, which is not a number"
                + " with the others' decimal mark" * _is_number(cell),
                "Mend it, or leave that column out with --ignore-columns.",
            )
        if self._decimal is None and not np.isnan(both).any() and (point != comma).any():
            place, cell = self._first(point != comma, columns)
            # Those who write a decimal comma separate by semicolons.
            if "," in cell or self._separator == ";":
                raise InputError(
                    f"{place} holds {cell!r}, whose mark may set off decimals or thousands",
                    "Add --decimal point or --decimal comma.",
                )
        return np.array(chosen)

    def _first(self, found: Array, columns: Sequence[int]) -> tuple[str, str]:
        """The place of the first cell that is found, and its text."""
        position, index = np.argwhere(found)[0]
        line, row = next(itertools.islice(self._body(), position, None))
        name = f" ({self._header[columns[index]]})" if self._header else ""
        return f"{self._path}, line {line}, column {columns[index] + 1}{name},", row[columns[index]]

    def _body(self) -> Iterator[tuple[int, list[str]]]:
        for line, row in self._rows():
            is_header = row == self._header and line > self._first_line
            if line < self._first_line or is_header or _is_comment(row):
                continue
            if len(row) > self._width:
                raise InputError(
                    f"{self._path}, line {line}, has {len(row)} columns, not {self._width}"
                )
            last = line, row + [""] * (self._width - len(row))
            yield last
        if _SUMMARY.fullmatch(next(filter(None, last[1]))):
            raise InputError(f"{self._path}, line {last[0]}, sums up the others", "Remove it.")

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row that holds anything, up to its last such cell, after its line's number."""
        lines = io.StringIO(self._text, newline=None)
        reader = csv.reader(lines, delimiter=self._separator, skipinitialspace=True)
        try:
            for cells in reader:
                row = [cell.strip() for cell in cells]
                while row and not row[-1]:
                    row.pop()
                if row:
                    yield reader.line_num, row
        except csv.Error as error:
            raise InputError(f"{self._path}, line {reader.line_num}, is not CSV: {error}") from None


def _separator(text: str) -> str:
    """The first that most lines have outside quotes. A comma comes late, as numbers hold it too."""
    filled = filter(str.strip, io.StringIO(text, newline=None))
    lines = [
        re.sub(r'"[^"]*"', "", line).strip("\n ") for line in itertools.islice(filled, _FIRST_ROWS)
    ]
    return next((x for x in "\t;|, " if 2 * sum(x in line for line in lines) > len(lines)), ",")


def _counts_up(numbers: list[str]) -> bool:
    return len(numbers) > 2 and numbers == list(map(str, range(len(numbers))))


def _is_comment(row: list[str]) -> bool:
    """As NumPy writes them, and unlike a spreadsheet's #N/A."""
    return row[0].partition(" ")[0] == "#"


def _is_number(cell: str) -> bool:
    return not all(map(math.isnan, _values(cell)))


@functools.lru_cache(1 << 12)
def _values(cell: str) -> tuple[float, ...]:
    """Under a decimal point, and under a decimal comma. NaN is no number."""
    cell = cell.replace("\N{MINUS SIGN}", "-")
    return tuple(
        float(re.sub(rf"[^-+\deE{mark}]", "", cell).replace(mark, "."))
        if spelling.fullmatch(cell)
        else math.nan
        for mark, spelling in _SPELLINGS
    )
