"""Finding updates such as `x[i] += 1`, whose read needs no check for races of its own."""

from collections.abc import Hashable, Iterator

from vkrun.instruments.sanitizer.checked_code import CheckedCode
from vkrun.spirv.analysis.accesses import Access
from vkrun.spirv.generated_grammar import ATOMIC_OPS, Op

_SEPARATORS = ATOMIC_OPS | {Op.Label, Op.FunctionCall, Op.ControlBarrier, Op.MemoryBarrier}


def updates_in(code: CheckedCode) -> Iterator[tuple[Access, Access]]:
    """Yield each load from a buffer with the store to the same place that surely follows it.

    Whatever races with the load also races with the store, if that counts as having a value of its
    own. Both are on one line, so the finding's line stays the same.
    """
    loads: dict[Hashable, Access] = {}
    for places in code.places.values():
        for instruction, source, accesses in places:
            if instruction.opcode in _SEPARATORS:
                loads.clear()
            for access in (each for each in accesses if each.space == "buffer"):
                key = source, access.path.variable, *access.path.indices
                if instruction.opcode == Op.Load:
                    loads[key] = access
                elif instruction.opcode == Op.Store and key in loads:
                    yield loads.pop(key), access
