"""What the searches for chains of linalg ops share: giving up, and moving ops past others."""

from collections.abc import Collection, Mapping

from xdsl.ir import Operation, SSAValue

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch import editing
from vkrun.compilers.mlir.dispatch.linalg import nests


class MismatchError(Exception):
    """The ops are not what the search is for, or cannot be moved."""


def require(condition: object) -> None:
    """Give the search up, unless a condition holds."""
    if not condition:
        raise MismatchError


def touches_no_memory(op: Operation) -> bool:
    """Return whether an op needs at most the shape of a memref."""
    if editing.is_view(op) or ir.name_of(op) in editing.NO_ACCESS:
        return True
    return not (op.regions or any(map(ir.is_memref, op.operands)) or ir.name_of(op) == "func.call")


def require_can_wait(ops: Collection[Operation], order: Mapping[Operation, int]) -> None:
    """Give up unless some linalg ops of a block can all run at the place of the last."""
    read, written, positions = set[SSAValue](), set[SSAValue](), [*map(order.__getitem__, ops)]
    for op in [*order][min(positions) : max(positions) + 1]:
        if ir.name_of(op) not in nests.NAMES:
            require(touches_no_memory(op))
            continue
        for root, _, writes in nests.nest_of(op).touched:
            if op in ops:
                (written if writes else read).add(root)
            else:
                require(root not in written and not (writes and root in read))
