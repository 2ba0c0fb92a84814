"""Numbers as people write them."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from vkrun.base.errors import InputError, quoted
from vkrun.values.dtypes import Array, DType, convert, is_float, name_of

MAX_LITERAL_CHARACTERS = 1 << 28
MAX_RANK = 32
LARGEST_EXACT_FLOAT = 2**53  # Up to here, an f64 holds every whole number.
_JSON_NUMBERS_AT_ONCE = 1 << 14
_MAX_NUMBER_CHARACTERS = 400
_WORDS = {"true": 1, "false": 0}
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,18}")  # Not -0, which only a float can hold.
_TOKEN = re.compile(r"[\[\],]|[^\s\[\],]+")


class NumberError(InputError):
    """A token that is no number of the wanted type, with its position among the tokens."""

    def __init__(self, message: str, position: int = 0) -> None:
        super().__init__(message)
        self.position = position


def parse_number(token: str) -> int | float:
    """Return the number that a token spells. A whole number stays exact, however it is written."""
    text = token.strip().lower().replace("\N{MINUS SIGN}", "-")
    try:
        if len(text) > _MAX_NUMBER_CHARACTERS:
            raise ValueError
        if text in _WORDS:
            return _WORDS[text]
        if "0x" in text:
            return float.fromhex(text) if "." in text or "p" in text else int(text, 16)
        value = float(text)
        if math.isinf(value) and "inf" not in text:
            raise OverflowError
    except OverflowError:
        raise NumberError(f"{token.strip()[:40]} does not fit in any type") from None
    except ValueError:
        hint = "; this value was abridged: save the whole with --out" if text == "..." else ""
        raise NumberError(f"{quoted(token.strip()[:40])} is not a number{hint}") from None
    if math.isfinite(value) and abs(value) >= LARGEST_EXACT_FLOAT:
        from decimal import Decimal

        return int(Decimal(text))
    return value


def is_number(token: str) -> bool:
    try:
        parse_number(token)
    except NumberError:
        return False
    return True


def to_array(tokens: Sequence[str], dtype: DType) -> Array:
    """Return the tokens as a flat array, or raise a NumberError with the position of a bad one."""
    try:
        if not is_float(dtype):
            return _integer_array([int(token) for token in tokens], dtype)
        values = np.array([float(token) for token in tokens], np.float64)
        if not np.isinf(values).any():
            return convert(values, dtype)
    except (ValueError, InputError):
        pass  # The slow way reads more spellings, and finds the fault.
    numbers = [_parse_in_range(token, position, dtype) for position, token in enumerate(tokens)]
    return (
        convert(np.array(numbers, np.float64), dtype)
        if is_float(dtype)
        else _integer_array(numbers, dtype)
    )


def _integer_array(numbers: Sequence[int | float], dtype: DType) -> Array:
    limits = np.iinfo(dtype)
    if numbers and not limits.min <= min(numbers) <= max(numbers) <= limits.max:
        raise ValueError
    return np.array(numbers, dtype)


def _parse_in_range(token: str, position: int, dtype: DType) -> int | float:
    try:
        number = parse_number(token)
    except NumberError as error:
        raise NumberError(str(error), position) from None
    try:
        if is_float(dtype):
            if abs(number) > 6e4:  # Anything less fits in every float type.
                convert(np.array(float(number)), dtype)
            return float(number)
        if number == int(number) and np.iinfo(dtype).min <= int(number) <= np.iinfo(dtype).max:
            return int(number)
    except (InputError, OverflowError, ValueError):
        pass
    raise NumberError(f"{token.strip()[:40]} does not fit in {name_of(dtype)}", position)


def split_literal(text: str) -> tuple[list[str], tuple[int, ...]]:
    """Return the tokens and the shape of `1,2`, `1 2`, `[[1,2],[3,4]]` or `[1 2][3 4]`."""
    if len(text) > MAX_LITERAL_CHARACTERS:
        raise InputError(
            f"a literal is longer than the limit of {MAX_LITERAL_CHARACTERS:,} characters"
        )
    numbers: list[str] = []
    counts = [0]  # How many items each open bracket has so far.
    lengths: dict[int, int] = {}  # The length of the lists at each depth.
    depths = set()
    previous = "["
    for token in _TOKEN.findall(text):
        if token == ",":
            if previous in ("[", ","):
                raise InputError(f"a value is missing before a comma, after {len(numbers)} values")
        elif token == "]":
            if len(counts) == 1:
                raise InputError("a ] has no [")
            length = counts.pop()
            if lengths.setdefault(len(counts), length) != length:
                raise InputError(f"rows differ in length: {lengths[len(counts)]} and {length}")
        else:
            counts[-1] += 1
            if token == "[":
                counts.append(0)
                if len(counts) > MAX_RANK:
                    raise InputError(f"brackets are nested deeper than the limit of {MAX_RANK - 1}")
            else:
                numbers.append(token)
                depths.add(len(counts) - 1)
        previous = token
    if len(counts) > 1:
        raise InputError("a [ has no ]")
    if depths - {len(lengths)}:
        raise InputError("numbers and lists stand side by side")
    inner = tuple(lengths[depth] for depth in sorted(lengths))
    return numbers, inner if counts[0] == 1 else (counts[0], *inner)


def parse_json(text: str) -> Any:
    """Return JSON as Python data. A string is read as a number, since "nan" and "inf" need one."""

    def numbers(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: numbers(value) for key, value in item.items()}
        if isinstance(item, list):
            return [numbers(value) for value in item]
        return parse_number(item) if isinstance(item, str) else item

    try:
        return numbers(
            json.loads(
                text,
                parse_float=parse_number,
                parse_int=_int_or_float,
                object_pairs_hook=_without_repeats,
            )
        )
    except json.JSONDecodeError as error:
        raise InputError(
            f"bad JSON at line {error.lineno}, column {error.colno}: {error.msg}"
        ) from None
    except (RecursionError, ValueError):
        raise InputError(
            "the JSON is nested too deeply, or has a number that is too long"
        ) from None


def parse_json_array(text: str, dtype: DType) -> Array:
    """Return the array for a JSON number, or for nested lists of numbers."""
    try:
        items = np.array(parse_json(text), object)
    except ValueError:
        raise InputError("its rows differ in length, or are nested too deeply") from None
    if items.ndim > MAX_RANK:
        raise InputError(f"brackets are nested deeper than the limit of {MAX_RANK}")
    flat, array = items.reshape(-1), np.empty(items.size, dtype)
    for start in range(0, items.size, _JSON_NUMBERS_AT_ONCE):
        part = slice(start, start + _JSON_NUMBERS_AT_ONCE)
        if any(isinstance(item, list) for item in flat[part]):
            raise InputError("its rows differ in length")
        array[part] = to_array(["null" if x is None else str(x) for x in flat[part]], dtype)
    return array.reshape(items.shape)


def _int_or_float(token: str) -> int | float:
    """Return the number, as an integer if it is written as one."""
    return int(token) if _WHOLE.fullmatch(token) else parse_number(token)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise InputError(f"the member {quoted(key)} is given twice")
        members[key] = value
    return members


def parse_constant(text: str) -> Any:
    """Return the V of `--push NAME=V` or `--spec NAME=V`: a number, a list or a JSON object."""
    if "{" in text:
        return parse_json(text)
    tokens, shape = split_literal(text)
    if not tokens:
        raise InputError("a value is missing")
    return np.array(list(map(_int_or_float, tokens)), object).reshape(shape).tolist()
