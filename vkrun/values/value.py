"""The contents of one argument."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from vkrun.base.errors import printable
from vkrun.spirv import interface
from vkrun.values.dtypes import Array, dtype_named


class Value(NamedTuple):
    """An array, or the bytes of a block."""

    array: Array  # It is contiguous.
    layout: interface.Struct | None = None  # If set, `array` holds the bytes of this block.
    records: Array | None = None  # The same memory, if it came as an array of records.

    @property
    def raw(self) -> Array:
        """The same memory, as flat bytes."""
        return self.array.reshape(-1).view(np.uint8)

    def copy(self) -> "Value":
        return Value(self.array.copy(), self.layout)

    def fields(self) -> Iterator[tuple[str, Array]]:
        """Yield a path and a view for each scalar member, with an axis for each array around it."""
        if self.layout is None:
            yield "", self.array
        else:
            yield from self._leaves(self.layout, "", 0, (), ())

    def _leaves(
        self,
        layout: interface.Type,
        path: str,
        offset: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
    ) -> Iterator[tuple[str, Array]]:
        if isinstance(layout, interface.Struct):
            for key, member in zip(layout.keys, layout.members, strict=True):
                name = f"{path}.{printable(key)}"
                yield from self._leaves(member.type, name, offset + member.offset, shape, strides)
        elif isinstance(layout, interface.Array):
            room = self.array.nbytes - offset - layout.element.size
            length = layout.length or max(room // layout.stride + 1, 0)
            yield from self._leaves(
                layout.element, path, offset, (*shape, length), (*strides, layout.stride)
            )
        elif 0 not in shape:
            dtype = dtype_named("u32" if layout.name == "bool" else layout.name)
            yield path, np.ndarray(shape, dtype, self.array.data, offset, strides)
