"""Packing the push constants that the caller gives into the bytes that the kernel reads."""

import struct
from collections.abc import Mapping
from typing import Any

from vkrun.base.errors import InputError, counted
from vkrun.base.integers import round_up
from vkrun.runtime.arguments.element_types import DeclaredTypes
from vkrun.runtime.arguments.memref import format_of, is_record
from vkrun.runtime.arguments.records import layout_mismatch, type_and_shape
from vkrun.runtime.launch.program import Program
from vkrun.spirv.interface import Array, Struct, Type
from vkrun.spirv.packing import pack

_CODES = {"f16": "e", "f32": "f", "f64": "d", "i8": "b", "i16": "h", "i32": "i", "i64": "q"}
_CODES |= {f"u{name[1:]}": code.upper() for name, code in _CODES.items() if name[0] == "i"}


class PushPacker:
    """Packs the push constants of one program."""

    def __init__(self, program: Program) -> None:
        self._title = program.title
        self._layout = program.entry.push_constants
        self._size = round_up(program.entry.push_constant_bytes, 4)
        scalars = _scalars_in(self._layout) if self._layout else frozenset()
        self._types = DeclaredTypes(scalars, are_members=True)
        self._keys = self._layout.keys if self._layout else []
        self._flat = _flat_packer(self._layout, self._size) if self._layout else None

    def __call__(self, push: Any) -> bytes:
        if self._flat and type(push) is dict and len(push) == len(self._keys):
            try:
                return self._flat.pack(*[push[key] for key in self._keys])
            except (KeyError, struct.error, OverflowError, TypeError):
                pass  # The general way converts more, and says what is wrong.
        what = f"the push-constant block of {self._title}"
        if push is None or isinstance(push, Mapping):
            if self._layout is None:
                if push:
                    raise InputError(f"{self._title} has no push constants")
                return b""
            return pack(self._layout, push or {}, what).ljust(self._size, b"\0")
        try:
            view = memoryview(push)
        except (TypeError, ValueError):
            raise InputError(f"push takes a dict or bytes, not a {type(push).__name__}") from None
        data = view.tobytes()
        self._types.check(format_of(type(push), view.format), "push", f"{what} is {self._layout}")
        given = type_and_shape(push) if is_record(view.format) else None
        if self._layout and given and (fault := layout_mismatch(self._layout, *given)):
            raise InputError(f"push {fault}; {what} is {self._layout}: pass a dict of its members")
        needed = self._layout.size if self._layout else 0
        if not needed <= len(data) <= self._size:
            raise InputError(f"push has {counted(len(data), 'byte')}; {what} has {needed}")
        return data.ljust(self._size, b"\0")


def _flat_packer(layout: Struct, size: int) -> struct.Struct | None:
    """Return a quick packer for a block of plain scalars in order, or None for any other block."""
    form, end = "<", 0
    for member in layout.members:
        code = _CODES.get(str(member.type)) if not isinstance(member.type, Struct) else None
        if code is None or member.offset < end:
            return None
        form += f"{member.offset - end}x{code}"
        end = member.offset + member.type.size
    return struct.Struct(f"{form}{size - end}x")


def _scalars_in(layout: Type) -> frozenset[str]:
    if isinstance(layout, Struct):
        return frozenset().union(*(_scalars_in(member.type) for member in layout.members))
    return _scalars_in(layout.element) if isinstance(layout, Array) else frozenset([layout.name])
