"""Elements of an output that no launch of a case writes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from vkrun.base.errors import counted
from vkrun.instruments.findings import Finding
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.analysis.usage import Usage
from vkrun.spirv.generated_grammar import ATOMIC_OPS, Op
from vkrun.spirv.interface import Binding, Struct
from vkrun.values.dtypes import Array
from vkrun.values.value import Value

_RANGES_SHOWN = 8


class _Output(NamedTuple):
    """An argument that some launch writes."""

    label: str
    value: Value
    missing: Array  # For each byte, 1 if nothing has written it yet.


class Coverage:
    """What the launches so far have written of each output."""

    def __init__(self, exempt: list[Value]) -> None:
        self._exempt = {value.raw.ctypes.data for value in exempt}
        self._outputs: dict[int, _Output] = {}  # By address.

    def exempt(self, value: Value) -> None:
        """Leave a value out of the report, whatever is written of it."""
        self._exempt.add(value.raw.ctypes.data)

    def add(self, label: str, value: Value, block: Struct | None, written: Array) -> None:
        """Add what one launch has written of a value.

        `written` has a flag for each byte of a block, or for each texel of an image.
        """
        size, address = value.raw.size, value.raw.ctypes.data
        if block:
            missing = _missing_bytes(written, size, block)
        else:
            missing = np.repeat(~written, size // max(len(written), 1)).view(np.uint8)
        earlier = self._outputs.get(address)
        if earlier and len(earlier.missing) == len(missing):
            missing &= earlier.missing
        self._outputs[address] = _Output(label, value, missing)

    def findings(self) -> Iterator[Finding]:
        for address, (what, value, missing) in self._outputs.items():
            if address not in self._exempt and missing.any():
                noun = "byte" if value.layout else "element"
                positions = np.unique(np.flatnonzero(missing) // value.array.itemsize)
                ranges = _ranges_of(positions)
                listed = f"{_ranges_text(ranges)} ({counted(positions.size, noun)})"
                message = f"{what} has {noun}s that were never written: {listed}"
                yield Finding("unwritten", message, {"what": what, "ranges": ranges})


def is_appended_to(analysis: Analysis, usage: Usage, binding: Binding) -> bool:
    """Return whether an atomic counter indexes the writes, so that the end may stay empty."""
    pending = [each.result for each in usage.instructions() if each.opcode in ATOMIC_OPS]
    counters = set(pending)
    while pending:
        value = pending.pop()
        for user in usage.users.get(value, ()):
            following = {user.result} | (usage.derived(user, value) or set())
            if user.opcode == Op.Store:
                root = analysis.pointers.from_root(user.pointer).variable
                if value == user.pointer != root and root in binding.variables:
                    return True
                following = {root} - set(binding.variables)
            pending += following - counters
            counters |= following
    return False


def _missing_bytes(written: Array, size: int, block: Struct) -> Array:
    """Return 1 for every byte of each scalar whose first byte is not written, and else 0."""
    bits = np.zeros(size + 8, np.uint8)
    bits[:size] = written[:size]
    missing = np.zeros_like(bits)
    for _, field in Value(missing[:size], block).fields():
        start = field.ctypes.data - missing.ctypes.data
        marks: Array = np.ndarray(field.shape, np.uint8, bits.data, start, field.strides)
        shape, strides = (*field.shape, field.itemsize), (*field.strides, 1)
        np.ndarray(shape, np.uint8, missing.data, start, strides)[...] = 1 - marks[..., None]
    return missing[:size]


def _ranges_of(positions: Array) -> list[tuple[int, int]]:
    """Return the first and last of each run of consecutive positions."""
    breaks = np.flatnonzero(np.diff(positions) > 1)
    firsts, lasts = positions[np.r_[0, breaks + 1]], positions[np.r_[breaks, -1]]
    return list(zip(firsts.tolist(), lasts.tolist(), strict=True))


def _ranges_text(ranges: list[tuple[int, int]]) -> str:
    shown, hidden = ranges[:_RANGES_SHOWN], ranges[_RANGES_SHOWN:]
    listed = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in shown)
    return listed + (f" and {counted(len(hidden), 'more range')}" if hidden else "")
