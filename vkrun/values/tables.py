"""CSV, TSV and plain text, as people and spreadsheets save them.

The text is read in blocks of lines, since a Python object for each cell of a long table would take
many times the size of the file.
"""

import contextlib
import csv
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from vkrun.base.errors import InputError, counted, quoted
from vkrun.values import headings
from vkrun.values.decimal_marks import DecimalMark, Row, find_decimal_mark
from vkrun.values.dtypes import Array, DType, convert, is_float
from vkrun.values.numbers import LARGEST_EXACT_FLOAT, NumberError, to_array

_BLOCK_CHARACTERS = 1 << 16
_SAMPLED_LINES = 1000  # The separator is chosen from this many.
_MOST_HEADINGS = 10_000
_STARTS_LIKE_A_NUMBER = re.compile(r"""[\s"',;]*[-+\N{MINUS SIGN}]?[.,]?\d""")
_DECIMAL_WITH_COMMA = re.compile(r"-?\d+(\.\d{3})*(,\d+)?")


class _Lines(NamedTuple):
    """The lines of a text from `start` on. The first of them has the number `number`."""

    text: str
    start: int = 0
    number: int = 1

    def has(self, part: str) -> bool:
        return self.text.find(part, self.start) >= 0

    def blocks(self) -> Iterator["_Lines"]:
        start, number = self.start, self.number
        while start < len(self.text):
            end = self.text.find("\n", start + _BLOCK_CHARACTERS) + 1 or len(self.text)
            yield _Lines(self.text[start:end], 0, number)
            start, number = end, number + self.text.count("\n", start, end)

    def filled(self) -> Iterator[tuple[int, str]]:
        """Yield each line that is neither blank nor a comment, with its number."""
        for block in self.blocks():
            for number, line in enumerate(block.text.split("\n"), block.number):
                bare = line.lstrip()
                if bare and (not bare.startswith("#") or _is_spreadsheet_error(bare)):
                    yield number, line

    def rows(self, separator: str | None) -> Iterator[Row]:
        rows = ((number, _cells(number, line, separator)) for number, line in self.filled())
        return (row for row in rows if row[1])

    def from_line(self, number: int) -> "_Lines":
        start = self.start
        for _ in range(number - self.number):
            start = self.text.index("\n", start) + 1
        return _Lines(self.text, start, number)


def read_table(text: str, dtype: DType, tabs: bool, sized: bool = False) -> Array:
    """Return the numbers of a table. One row or one column gives a 1-D array.

    `tabs` says that a comma never separates, and `sized` that the caller will check the count.
    """
    separator = _separator(_Lines(text), tabs)
    header, first = _header_and_first_row(_Lines(text).rows(separator))
    if first is None:
        return np.zeros(0, dtype)
    body = _Lines(text).from_line(first[0])
    if header:
        _check_header(header, first, separator)
    if separator == "," and is_float(dtype) and not sized and body.has(","):
        _refuse_column_of_decimal_commas(header, body)
    has_commas_in_cells = body.has(",") and (separator != "," or body.has('"'))
    may_group_with_points = separator in (";", "\t") and body.has(".")
    mark = None
    if has_commas_in_cells or may_group_with_points:
        mark = find_decimal_mark(body.rows(separator), separator)
    reader = _BlockReader(dtype, separator, mark, first)
    array = np.concatenate([reader.read(block) for block in body.blocks()])
    width = len(first[1])
    return array.reshape(-1, width) if reader.is_rectangular and 1 < width < array.size else array


class _BlockReader:
    """A reader of the blocks of one table, which checks each row's width against the first's."""

    def __init__(
        self, dtype: DType, separator: str | None, mark: DecimalMark | None, first: Row
    ) -> None:
        self._dtype, self._separator, self._mark = dtype, separator, mark
        self._first_line, self._width = first[0], len(first[1])
        self.is_rectangular = True  # Only numbers that spaces separate may be wrapped freely.

    def read(self, block: _Lines) -> Array:
        """Return the numbers of a block as a flat array."""
        if block.text.strip() and not (self._mark and self._mark.mark == ","):
            with contextlib.suppress(ValueError, InputError):
                lines = block.text.split("\n")
                table = np.loadtxt(lines, delimiter=self._separator, comments=None, ndmin=2)
                # Past that bound, a number may have been rounded, or have overflowed.
                if table.shape[1] == self._width and not (abs(table) >= LARGEST_EXACT_FLOAT).any():
                    return convert(table.reshape(-1), self._dtype)
        return self._cell_by_cell(list(block.rows(self._separator)))

    def _cell_by_cell(self, rows: list[Row]) -> Array:
        """Parse rows without NumPy: slower, but it takes more spellings, and names a bad line."""
        ragged = next((row for row in rows if len(row[1]) != self._width), None)
        self.is_rectangular &= ragged is None
        if ragged and self._separator:
            raise InputError(
                f"line {ragged[0]} has {counted(len(ragged[1]), 'value')}, but line "
                f"{self._first_line} has {self._width}"
            )
        cells = [cell for _, row in rows for cell in row]
        try:
            if self._mark:
                cells = list(map(self._mark.with_point, cells, itertools.count()))
            return to_array(cells, self._dtype)
        except NumberError as error:
            line = [number for number, row in rows for _ in row][error.position]
            cause = str(error) if cells[error.position] else "a cell is empty"
            could_be_title = line == self._first_line and "is not a number" in cause
            hint = "; if that line is a title, put a # in front of it" * could_be_title
            raise InputError(f"line {line}: {cause}{hint}") from None


def _is_spreadsheet_error(line: str) -> bool:
    """Return whether a line starts with a cell such as #N/A, which only looks like a comment."""
    return headings.MISSING.fullmatch(re.split(r"[\s,;]", line, maxsplit=1)[0]) is not None


def _separator(lines: _Lines, tabs: bool) -> str | None:
    """Return the separator of cells, or None for spaces. Titles and quoted text do not count."""
    head = [line.strip() for _, line in itertools.islice(lines.filled(), _SAMPLED_LINES)]
    data = [x for x in head if _STARTS_LIKE_A_NUMBER.match(x) and not headings.has_words(x)]
    sample = re.sub(r'"[^"\n]*"', "0", "\n".join(data or head[-1:]))
    if ";" in sample:
        return ";"
    if "\t" in sample and not re.search(r",\s|\s,|\S +\S", sample):
        return "\t"
    if tabs:
        return None if " " in sample else "\t"
    return "," if "," in sample or " " not in sample else None


def _cells(number: int, line: str, separator: str | None) -> list[str]:
    """Return the cells of a line, up to the last that is filled."""
    if separator is None:
        return line.split()
    try:
        cells = (
            next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            if '"' in line
            else line.split(separator)
        )
    except csv.Error as error:
        raise InputError(f"line {number}: {error}") from None
    cells = [cell.strip() for cell in cells]
    if cells == [""] and '"' in line:
        return cells  # That is how a table of one column spells a missing value.
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _header_and_first_row(rows: Iterator[Row]) -> tuple[Row | None, Row | None]:
    """Return the last heading above the values, and the first row of values."""
    header = None
    undecided: list[Row] = []
    for row in itertools.islice(rows, _MOST_HEADINGS):
        if headings.is_heading(row[1]):
            header, undecided = row, []
        elif headings.may_be_title(row[1]):
            undecided.append(row)
        else:
            # A single cell above several columns is a title, even if it is "2024 results".
            suspects = (each for each in undecided if len(each[1]) > 1 or len(row[1]) == 1)
            return header, next(suspects, row)
    if found := next(iter(undecided), header):
        raise InputError(f"line {found[0]}: {quoted(found[1][0][:40])} is not a number")
    return None, None


def _check_header(header: Row, first: Row, separator: str | None) -> None:
    line, names = header
    if not names[0] and len(names) == len(first[1]):
        raise InputError(
            f"line {line}: the first column has no name, like an index: remove it, or name it"
        )
    if separator == "\t" and all(len(row) == 1 and "," in row[0] for row in (names, first[1])):
        raise InputError(
            f"line {line} has a comma, so the commas below may separate cells or mark decimals: "
            "name the file .csv for the first, or write points for the second"
        )


def _refuse_column_of_decimal_commas(header: Row | None, body: _Lines) -> None:
    """Refuse rows such as 1,5 if the header names one column, or a row such as 1,05 follows."""
    if header and len(header[1]) > 1:
        return
    cause = ""
    for line, cells in body.rows(","):
        if len(cells) > 2 or not _DECIMAL_WITH_COMMA.fullmatch(joined := ",".join(cells)):
            return
        if header and len(cells) == 2:
            cause = f"line {header[0]} names one column"
        elif re.search(r",0\d", joined):
            cause = cause or f"line {line} has {joined}"
    if cause:
        raise InputError(
            f"{cause}, so the commas may mark decimals or thousands: write the numbers as 1234.5, "
            "or put a shape in front for two columns"
        )
