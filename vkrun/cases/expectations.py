"""What a buffer must hold after a launch."""

from typing import NamedTuple

from vkrun.base.errors import InputError
from vkrun.cases.case_values import CaseValues
from vkrun.values.dtypes import convert, name_of, type_text
from vkrun.values.parser import ValueContext, can_stand_for
from vkrun.values.value import Value


class Expectation(NamedTuple):
    """A buffer and the value that it must hold, both with one type and shape."""

    what: str  # How a report names the buffer.
    actual: Value  # A view of the buffer, which the launch will fill.
    expected: Value


def parse_expectation(
    what: str, actual: Value, text: str, context: ValueContext, values: CaseValues
) -> Expectation:
    """Return the expectation that `actual` holds `text`, which takes its type and shape from it."""
    array = actual.array
    if actual.layout:
        own = context._replace(element=None, shape=None, block=actual.layout)
    else:
        channels = array.shape[-1] if array.ndim == 3 else 1 if array.ndim == 2 else None
        own = context._replace(element=name_of(array.dtype), shape=array.shape, channels=channels)
    expected = values.parse(text, own._replace(max_bytes=context.max_bytes * 8))
    if actual.layout or expected.layout:
        if expected.array.nbytes != array.nbytes:
            raise InputError(
                f"it has {expected.array.nbytes:,} bytes; the buffer has {array.nbytes:,}"
            )
        if expected.layout:
            return Expectation(what, Value(actual.raw, expected.layout), expected)
        typed = actual.raw.view(expected.array.dtype).reshape(expected.array.shape)
        return Expectation(what, Value(typed), expected)
    if not can_stand_for(expected.array.shape, array.shape):
        raise InputError(f"it is {type_text(expected.array)}; the buffer is {type_text(array)}")
    converted = convert(expected.array, array.dtype).reshape(array.shape)
    return Expectation(what, actual, Value(converted))
