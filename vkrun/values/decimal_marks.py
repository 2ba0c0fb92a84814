"""Commas and points inside the cells of a table, where either may mark decimals or thousands."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from vkrun.base.errors import InputError, quoted
from vkrun.values.numbers import NumberError

Row = tuple[int, list[str]]  # A line number, and the cells of that line.
_OTHER_MARK = {",": ".", ".": ","}
# A number whose thousands are set off by the key, as in 1,234.5 for the comma.
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+(\{point}\d*)?")
    for mark, point in _OTHER_MARK.items()
}


class DecimalMark(NamedTuple):
    """The decimal mark of a table, and the cell that shows it."""

    mark: str
    example: str

    def with_point(self, cell: str, position: int) -> str:
        """Return the cell with a decimal point, and with no marks of thousands."""
        thousands = _OTHER_MARK[self.mark]
        if thousands in cell and not _GROUPED[thousands].fullmatch(cell):
            pair = f"{quoted(self.example[:40])} and {quoted(cell[:40])}"
            raise NumberError(f"{pair} disagree on the decimal mark", position)
        return cell.replace(thousands, "").replace(self.mark, ".")


def find_decimal_mark(rows: Iterable[Row], separator: str | None) -> DecimalMark | None:
    """Return the mark of the first cell that can be read in only one way.

    If no cell tells, a point marks decimals, and so does a comma between semicolons. The table is
    refused where that would be a guess.
    """
    comma: tuple[int, str] | None = None
    padded: dict[int, tuple[int, str]] = {}  # By column, a cell such as 1.000.
    whole: set[int] = set()  # The columns that have a number without a point.
    has_points = False
    for line, cells in rows:
        for column, cell in enumerate(cells):
            if mark := _mark_shown_by(cell):
                return DecimalMark(mark, cell)
            if "," in cell:
                comma = comma or (line, cell)
            elif "." in cell:
                has_points = True
                if cell.endswith("0"):
                    padded.setdefault(column, (line, cell))
            elif cell.lstrip("+-").isdecimal():
                whole.add(column)
    if comma and separator == ";" and not has_points:
        return DecimalMark(",", comma[1])
    # A program writes either 1.000 and 2.000, or 1 and 2. So 1.000 above 2 is likely a thousand.
    doubtful = comma or next((padded[column] for column in padded if column in whole), None)
    if doubtful is None:
        return None
    raise InputError(
        f"line {doubtful[0]}: the {'comma' if comma else 'point'} in {quoted(doubtful[1][:40])} "
        "may mark decimals or thousands: write the number as 1234.5 or 1234"
    )


def _mark_shown_by(cell: str) -> str | None:
    for mark, other in _OTHER_MARK.items():
        if _GROUPED[mark].fullmatch(cell):
            return other if other in cell or cell.count(mark) > 1 else None
    return next((mark for mark in _OTHER_MARK if mark in cell), None)
