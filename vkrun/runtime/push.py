"""Push constants, from what the caller gives to the bytes that the kernel reads."""

import struct
from collections.abc import Mapping
from typing import Any

from vkrun.base.errors import InputError, counted
from vkrun.base.integers import round_up
from vkrun.runtime.checks import check_type
from vkrun.runtime.memref import element_of
from vkrun.runtime.program import Program
from vkrun.runtime.records import misfit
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
        self._scalars = _scalars_in(self._layout) if self._layout else frozenset()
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
        check_type(view.format, self._scalars, "push", f"{what} is {self._layout}")
        if self._layout and (fault := self._misfit(push, view)):
            raise InputError(f"push {fault}; {what} is {self._layout}: pass a dict of its members")
        needed = self._layout.size if self._layout else 0
        if not needed <= len(data) <= self._size:
            raise InputError(f"push has {counted(len(data), 'byte')}; {what} has {needed}")
        return data.ljust(self._size, b"\0")

    def _misfit(self, push: Any, view: memoryview) -> str | None:
        if getattr(getattr(push, "dtype", None), "names", None):
            return misfit(self._layout, push.dtype, push.shape)
        kinds = {name.replace("u", "i").replace("bool", "i32") for name in self._scalars}
        element = element_of(view.format, "push")
        return f"holds only {element}" if element and len(kinds) > 1 else None


def _flat_packer(layout: Struct, size: int) -> struct.Struct | None:
    """A quick packer for a block of plain scalars in order, or None for any other block."""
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
