"""CSV, TSV and plain text, as people and spreadsheets save them."""

import csv
import re

from vkrun.base.errors import InputError, counted, quoted
from vkrun.values.dtypes import Array, DType, is_float
from vkrun.values.numbers import NumberError, parse_number, to_array

_Row = tuple[int, list[str]]  # A line number, and its cells.
_STARTS_LIKE_A_NUMBER = re.compile(r"""[\s"',;]*[-+\N{MINUS SIGN}]?[.,]?\d""")
_MISSING = re.compile(r"#?n/?a|null|none|#[a-z/0]+[!?]", re.IGNORECASE)
_MARKED = re.compile(r"[^,]*,[^,.]*|[^.]*(\.[^,.]*)?")
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+(\{point}\d*)?")
    for mark, point in [(",", "."), (".", ",")]
}


def read_table(text: str, dtype: DType, tabs: bool, sized: bool = False) -> Array:
    """One row or one column gives a 1-D array.

    `tabs` says that a comma never separates, and `sized` that the caller will check the count.
    """
    lines = [
        (number, line)
        for number, line in enumerate(text.split("\n"), 1)
        if line.strip() and (not line.lstrip().startswith("#") or _MISSING.match(line.lstrip()))
    ]
    separator = _separator([line for _, line in lines], tabs)
    rows = [row for row in (_cells(number, line, separator) for number, line in lines) if row[1]]
    headings = next((index for index, row in enumerate(rows) if not _is_heading(row[1])), len(rows))
    if rows and headings == len(rows):
        raise InputError(f"line {rows[0][0]}: {quoted(rows[0][1][0][:40])} is not a number")
    if headings:
        _check_header(
            rows[headings - 1],
            rows[headings:],
            doubtful=separator == "," and is_float(dtype) and not sized,
        )
    rows = rows[headings:]
    widths = {len(cells) for _, cells in rows}
    if separator and len(widths) > 1:
        number, cells = next(row for row in rows if len(row[1]) != len(rows[0][1]))
        raise InputError(
            f"line {number} has {counted(len(cells), 'value')}, but line {rows[0][0]} has "
            f"{len(rows[0][1])}"
        )
    tokens = [cell for _, cells in rows for cell in cells]
    try:
        array = to_array(_with_decimal_points(tokens, separator), dtype)
    except NumberError as error:
        number = [number for number, cells in rows for _ in cells][error.position]
        raise InputError(
            f"line {number}: {error if tokens[error.position] else 'a cell is empty'}"
        ) from None
    is_matrix = len(rows) > 1 and len(widths) == 1 and widths != {1}
    return array.reshape(len(rows), -1) if is_matrix else array


def _separator(lines: list[str], tabs: bool) -> str | None:
    """The separator of cells, or None for spaces. Titles and quoted text are not looked at."""
    data = [line for line in lines if _STARTS_LIKE_A_NUMBER.match(line)] or lines[-1:]
    sample = re.sub(r'"[^"\n]*"', "0", "\n".join(line.strip() for line in data))
    if ";" in sample:
        return ";"
    if "\t" in sample and not re.search(r",\s|\s,|\S +\S", sample):
        return "\t"
    if tabs:
        return None if " " in sample else "\t"
    return "," if "," in sample or " " not in sample else None


def _cells(number: int, line: str, separator: str | None) -> _Row:
    if separator is None:
        cells = line.split()
    elif '"' not in line:
        cells = line.split(separator)
    else:
        try:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        except csv.Error as error:
            raise InputError(f"line {number}: {error}") from None
    cells = [cell.strip() for cell in cells]
    if cells == [""] and '"' in line:
        raise InputError(f"line {number}: a cell is empty")
    while cells and not cells[-1]:
        cells.pop()
    return number, cells


def _check_header(header: _Row, rows: list[_Row], doubtful: bool) -> None:
    number, names = header
    if not names[0] and len(names) == len(rows[0][1]):
        raise InputError(
            f"line {number}: the first column has no name, like an index: remove it, or name it"
        )
    is_pairs = all(re.fullmatch(r"-?\d+(,\d+)?", ",".join(cells)) for _, cells in rows)
    if doubtful and len(names) == 1 and is_pairs and any(len(cells) == 2 for _, cells in rows):
        raise InputError(
            f"line {number} names one column, so the commas below may mark decimals: write them "
            "as points, or put a shape in front for two columns"
        )


def _is_heading(cells: list[str]) -> bool:
    """A mistyped or missing number is no heading: it must be reported, not passed over."""
    for cell in cells:
        if _STARTS_LIKE_A_NUMBER.match(cell) or _MISSING.fullmatch(cell):
            return False
        try:
            parse_number(cell)
        except NumberError:
            continue
        return False
    return True


def _with_decimal_points(tokens: list[str], separator: str | None) -> list[str]:
    """A comma inside a cell marks decimals or thousands. The file as a whole must say which."""
    with_commas = [position for position, token in enumerate(tokens) if "," in token]
    for position in with_commas:
        if not _MARKED.fullmatch(tokens[position]):
            raise NumberError(f"{quoted(tokens[position][:40])} is not one number", position)
    dotted = [position for position, token in enumerate(tokens) if "." in token]
    if not with_commas:
        return tokens
    decimal_commas = [p for p in with_commas if not _GROUPED[","].fullmatch(tokens[p])]
    decimal_points = [p for p in dotted if not _GROUPED["."].fullmatch(tokens[p])]
    if decimal_commas and decimal_points:
        comma, point = tokens[decimal_commas[0]], tokens[decimal_points[0]]
        raise NumberError(
            f"{quoted(comma[:40])} and {quoted(point[:40])} disagree on the decimal mark",
            decimal_commas[0],
        )
    if decimal_points or (
        not decimal_commas and any(tokens[p].count(",") > 1 for p in with_commas)
    ):
        return [token.replace(",", "") for token in tokens]
    if decimal_commas or (separator == ";" and not dotted):
        return [token.replace(".", "").replace(",", ".") for token in tokens]
    raise NumberError(
        f"the comma in {quoted(tokens[with_commas[0]])} may mark decimals or thousands: write the "
        "number with a decimal point, or with no mark",
        with_commas[0],
    )
