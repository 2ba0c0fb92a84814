"""Holding an array's own layout against the kernel's, so that no field is misread."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from vkrun.base.errors import InputError, printable
from vkrun.runtime.parameters import label
from vkrun.runtime.program import Program
from vkrun.spirv.interface import Array, Scalar, Struct, Type

_MOST_FIELDS = 4096  # Any fault in a longer record shows in these.


class _Field(NamedTuple):
    """One scalar of a record."""

    name: str
    offset: int
    type: str

    def __str__(self) -> str:
        return f"{printable(self.name) or 'a field'} ({self.type}) at byte {self.offset}"


def structured_arguments(program: Program) -> dict[int, Struct]:
    """The blocks that are more than numbers of one type without gaps."""
    return {
        index: parameter.binding.block
        for index, parameter in enumerate(program.parameters)
        if parameter.binding and parameter.binding.block and parameter.shape is None
        if len(parameter.binding.variables) <= 1
    }


def check_layouts(program: Program, blocks: dict[int, Struct], arguments: Sequence[Any]) -> None:
    for index, argument in enumerate(arguments):
        dtype = getattr(argument, "dtype", None) or getattr(argument, "_dtype", None)
        if index not in blocks or not hasattr(dtype, "names"):
            continue
        if fault := misfit(blocks[index], dtype, tuple(argument.shape)):
            raise InputError(
                f"{label(index, program.parameters[index])} {fault}; {program.title} declares "
                f"{blocks[index]}: give it that layout, with its padding"
            )


@functools.lru_cache(maxsize=256)
def misfit(block: Struct, dtype: Any, shape: tuple[int, ...]) -> str | None:
    """How an array differs from a block, or None if it does not."""
    only = block.members[0] if len(block.members) == 1 else None
    items = only.type if only and isinstance(only.type, Array) and not only.offset else None
    if not dtype.names:
        return _misfit_of_rows(items, dtype, shape) if items else None
    theirs = list(itertools.islice(_fields_of_dtype(dtype, "", 0), _MOST_FIELDS))
    ours = _first_fields(items.element if items else block)
    if not items or len(theirs) != len(ours):  # One record may hold many items, or the reverse.
        starts = range(0, math.prod(shape) * dtype.itemsize, dtype.itemsize or 1)
        repeated = (x._replace(offset=start + x.offset) for start in starts for x in theirs)
        theirs, ours = list(itertools.islice(repeated, _MOST_FIELDS)), _first_fields(block)
    elif dtype.itemsize != items.stride and math.prod(shape) > 1:
        return f"has records of {dtype.itemsize} bytes, where the stride is {items.stride}"
    names = {field.name for field in ours}
    for given, needed in zip(theirs, ours, strict=False):
        is_moved = given.name != needed.name and given.name and given.name in names
        is_alike = given.type.replace("u", "i") == needed.type.replace("u", "i")
        if is_moved or given.offset != needed.offset or not is_alike:
            return f"has {given}, where the kernel has {needed}"
    return None


def _misfit_of_rows(items: Array, dtype: Any, shape: tuple[int, ...]) -> str | None:
    """Rows that hold just the numbers of an item lack its gaps."""
    fields = _first_fields(items.element)
    packed = sum(int(field.type.lstrip("bfiu")) // 8 for field in fields)
    is_dense = fields[-1].offset < packed if fields else True
    for axis in range(1, len(shape)):
        row = math.prod(shape[axis:]) * dtype.itemsize
        is_whole = math.prod(shape[1:]) * dtype.itemsize % items.stride == 0 and axis > 1
        if row == packed != items.stride and not (is_whole and not is_dense):
            return f"has rows of {row} bytes, where the stride is {items.stride}"
    return None


def _first_fields(layout: Type) -> list[_Field]:
    return list(itertools.islice(_fields_of(layout, "", 0), _MOST_FIELDS))


def _fields_of(layout: Type, name: str, offset: int) -> Iterator[_Field]:
    if isinstance(layout, Scalar):
        yield _Field(name, offset, layout.name.replace("bool", "u32"))
    elif isinstance(layout, Array):
        for position in range(layout.length or _MOST_FIELDS):
            yield from _fields_of(layout.element, name, offset + position * layout.stride)
    else:
        for member in layout.members:
            yield from _fields_of(member.type, member.name or "", offset + member.offset)


def _fields_of_dtype(dtype: Any, name: str, offset: int) -> Iterator[_Field]:
    """A field that is named as padding, or has no type, is left out."""
    if dtype.names:
        for key in sorted(dtype.names, key=lambda key: dtype.fields[key][1]):
            if not key.lower().lstrip("_").startswith(("pad", "unused", "reserved")) and key != "_":
                yield from _fields_of_dtype(
                    dtype.fields[key][0], key, offset + dtype.fields[key][1]
                )
    elif dtype.subdtype:
        for position in range(math.prod(dtype.shape)):
            yield from _fields_of_dtype(dtype.base, name, offset + position * dtype.base.itemsize)
    elif dtype.kind == "c":
        half = dtype.itemsize // 2
        yield from (_Field(name, offset + start, f"f{8 * half}") for start in (0, half))
    elif dtype.kind in "iufb":
        yield _Field(name, offset, f"{dtype.kind.replace('b', 'u')}{8 * dtype.itemsize}")
