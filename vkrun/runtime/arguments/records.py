"""Comparing an array's own layout with the kernel's, so that no field is misread."""

import functools
import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from vkrun.base.errors import InputError, printable
from vkrun.runtime.arguments.parameters import Parameter, label
from vkrun.runtime.arguments.spans import DeviceArray, dtype_of, view_of
from vkrun.spirv.interface import Array, Scalar, Struct, Type, scalar_bytes

_MAX_FIELDS = 4096  # Any fault in a longer record shows in these.
_LONGEST_VECTOR = 4


class _Field(NamedTuple):
    """One scalar of a record."""

    name: str
    offset: int
    type: str

    @property
    def is_named_as_padding(self) -> bool:
        bare = self.name.lower().lstrip("_")
        return self.name == "_" or bare.startswith(("pad", "unused", "reserved"))

    def __str__(self) -> str:
        return f"{printable(self.name) or 'a field'} ({self.type}) at byte {self.offset}"


def is_structured(parameter: Parameter) -> bool:
    """Return whether a parameter is a block that is more than a list of numbers."""
    binding = parameter.binding
    is_list = parameter.shape is not None and len(parameter.shape) < 2
    return bool(binding and binding.block and len(binding.variables) <= 1 and not is_list)


def check_layouts(
    title: str, parameters: Sequence[Parameter], arguments: Sequence[Any], from_mlir: bool
) -> None:
    """Refuse an array whose fields or rows do not lie where the kernel reads them."""
    for index, (parameter, argument) in enumerate(zip(parameters, arguments, strict=False)):
        if is_structured(parameter) and (given := type_and_shape(argument)):
            assert parameter.binding and parameter.binding.block
            block = parameter.binding.block
            # MLIR's buffers are flat, and hold vectors only so that they move faster.
            fault = layout_mismatch(block, *given) or (not from_mlir and split_rows(block, *given))
            if fault:
                raise InputError(
                    f"{label(index, parameter)} {fault}; {title} declares {block}: give "
                    "it that layout, with its padding, or pass its bytes (--reinterpret)"
                )


def type_and_shape(argument: Any) -> tuple[Any, tuple[int, ...]] | None:
    """Return NumPy's type and the shape of an array, or None for untyped bytes."""
    if isinstance(argument, DeviceArray) and not argument.span.format:
        return None
    dtype = getattr(argument, "dtype", None)
    if hasattr(dtype, "names"):
        return dtype, tuple(argument.shape)
    ctypes = sys.modules.get("ctypes")
    if ctypes and isinstance(argument, (ctypes.Structure, ctypes.Array)):
        import numpy as np

        whole = np.dtype(type(argument))  # Its buffer leaves the padding out of its format.
        return whole.base, whole.shape
    if not (isinstance(argument, memoryview) or hasattr(argument, "__dlpack__")):
        return None
    view, form = view_of(argument, "an argument")
    return (dtype_of(argument), view.shape or ()) if form else None


def _items_of(block: Struct) -> Array | None:
    """Return the array that is all of the block, if there is one."""
    only = block.members[0] if len(block.members) == 1 else None
    return only.type if only and isinstance(only.type, Array) and not only.offset else None


@functools.lru_cache(maxsize=256)
def layout_mismatch(block: Struct, dtype: Any, shape: tuple[int, ...]) -> str | None:
    """Return how an array differs from a block, or None if it does not."""
    if not dtype.names:
        last = block.members[-1] if block.members else None
        if last and isinstance(last.type, Array) and (last.type.length is None or not last.offset):
            return _mismatch_of_rows(last.type, last.offset, dtype, shape)
        return None
    items, size, count = _items_of(block), dtype.itemsize or 1, math.prod(shape)
    if items and count > 1 and size % items.stride and items.stride % size:
        return f"has records of {size} bytes, where the stride is {items.stride}"
    record = list(itertools.islice(_fields_of_dtype(dtype, "", 0), _MAX_FIELDS))
    starts = range(0, count * size, size)
    repeated = (x._replace(offset=start + x.offset) for start in starts for x in record)
    theirs, ours = list(itertools.islice(repeated, _MAX_FIELDS)), _first_fields(block)
    if not (theirs and ours):
        return None
    end = count * size if len(theirs) < _MAX_FIELDS else theirs[-1].offset
    # A record that is as long as an item may spell out its padding, as x, y, z, w does for a vec3.
    may_fill_gaps = not items or size == items.stride
    return _mismatch_of_fields(theirs, [x for x in ours if x.offset < end], may_fill_gaps)


def _mismatch_of_fields(
    theirs: list[_Field], ours: list[_Field], may_fill_gaps: bool
) -> str | None:
    given_at, needed_at = ({x.offset: x for x in fields} for fields in (theirs, ours))
    shared = ({x.name for x in theirs} & {x.name for x in ours}) - {""}
    for needed in ours:
        given = given_at.get(needed.offset)
        is_spare = [x.is_named_as_padding and x.name not in shared for x in (needed, given) if x]
        if given is None and not any(is_spare):
            return f"has no field where the kernel has {needed}"
        if given and given.name != needed.name and shared & {given.name, needed.name}:
            return f"has {given}, where the kernel has {needed}"
        is_unlike = given and given.type.replace("u", "i") != needed.type.replace("u", "i")
        if is_unlike and not any(is_spare) and not (may_fill_gaps and _is_packed(given_at, needed)):
            return f"has {given}, where the kernel has {needed}"
    for given in () if may_fill_gaps or not ours else theirs:
        is_read = {given.offset, given.offset // 4 * 4} & needed_at.keys()
        if given.offset < ours[-1].offset and not (is_read or given.is_named_as_padding):
            return f"has {given}, where the kernel has padding"
    return None


def _is_packed(given_at: dict[int, _Field], word: _Field) -> bool:
    """Return whether several narrow fields fill an integer word, which the kernel then unpacks."""
    inside = (given_at.get(word.offset + byte) for byte in range(4))
    sizes = [scalar_bytes(x.type) for x in inside if x and not x.is_named_as_padding]
    return word.type in ("i32", "u32") and len(sizes) > 1 and sum(sizes) == 4


def _mismatch_of_rows(items: Array, start: int, dtype: Any, shape: tuple[int, ...]) -> str | None:
    """Return how an array's rows lack the padding of the kernel's items, or None if they fit."""
    fields = _first_fields(items.element)
    packed = sum(scalar_bytes(field.type) for field in fields)
    if packed == items.stride or _is_bytes_for(items.element, dtype):
        return None
    is_dense = fields[-1].offset < packed if fields else True
    for axis in range(1, len(shape)):
        row = math.prod(shape[axis:]) * dtype.itemsize
        is_whole = math.prod(shape[1:]) * dtype.itemsize % items.stride == 0 and axis > 1
        if row == packed and not (is_whole and not is_dense):
            return f"has rows of {row} bytes, where the stride is {items.stride}"
    rest = math.prod(shape) * dtype.itemsize - start
    is_packed = items.length is None and rest > 0 and not rest % packed
    if is_packed and 0 < rest % items.stride < items.element.size:
        return f"has items of {packed} bytes, where the stride is {items.stride}"
    return None


@functools.lru_cache(maxsize=256)
def split_rows(block: Struct, dtype: Any, shape: tuple[int, ...]) -> str | None:
    """Return how the rows of an array differ from the kernel's items, or None if they fit.

    Rows of 3 for `vec4[]` are points that lack a coordinate, while long rows are just many numbers
    that the kernel takes four at a time. No kernel does that with items of 12 or 24 bytes, so rows
    that split those have padding that the kernel lacks, or are transposed.
    """
    items = _items_of(block)
    if items is None or dtype.names or _is_bytes_for(items.element, dtype):
        return None
    # The bytes of a row, of a plane and so on. The whole array counts only if it is one item.
    parts = [math.prod(shape[axis:]) * dtype.itemsize for axis in range(len(shape), -1, -1)]
    if items.stride in parts[1:-1] or (items.stride == parts[-1] and items.length is None):
        return None
    is_vector = isinstance(items.element, Array) and (
        len(_first_fields(items.element)) <= _LONGEST_VECTOR
    )
    takes_long_rows = items.stride.bit_count() == 1
    for size in parts[1:-1]:
        is_short = dtype.itemsize < size < max(items.stride, _LONGEST_VECTOR * dtype.itemsize)
        tiles = not size % items.stride or (not items.stride % size and not is_vector)
        if not tiles and (is_short or (size > items.stride and not takes_long_rows)):
            return f"has rows of {size // dtype.itemsize}, where an item has {items.stride} bytes"
    return None


def _is_bytes_for(item: Type, dtype: Any) -> bool:
    """Return whether an array of single bytes stands for an item that has wider scalars."""
    return dtype.itemsize == 1 and any(scalar_bytes(x.type) > 1 for x in _first_fields(item))


def _first_fields(layout: Type) -> list[_Field]:
    return list(itertools.islice(_fields_of(layout, "", 0), _MAX_FIELDS))


def _fields_of(layout: Type, name: str, offset: int) -> Iterator[_Field]:
    if isinstance(layout, Scalar):
        yield _Field(name, offset, layout.name.replace("bool", "u32"))
    elif isinstance(layout, Array):
        for position in range(layout.length or _MAX_FIELDS):
            yield from _fields_of(layout.element, name, offset + position * layout.stride)
    else:
        for member in layout.members:
            yield from _fields_of(member.type, member.name or "", offset + member.offset)


def _fields_of_dtype(dtype: Any, name: str, offset: int) -> Iterator[_Field]:
    """Yield the scalars of a NumPy type. A field that has no type is left out."""
    if dtype.names:
        for key in sorted(dtype.names, key=lambda key: dtype.fields[key][1]):
            yield from _fields_of_dtype(dtype.fields[key][0], key, offset + dtype.fields[key][1])
    elif dtype.subdtype:
        for position in range(math.prod(dtype.shape)):
            yield from _fields_of_dtype(dtype.base, name, offset + position * dtype.base.itemsize)
    elif dtype.kind == "c":
        half = dtype.itemsize // 2
        yield from (_Field(name, offset + start, f"f{8 * half}") for start in (0, half))
    elif dtype.kind in "iufb":
        yield _Field(name, offset, f"{dtype.kind.replace('b', 'u')}{8 * dtype.itemsize}")
