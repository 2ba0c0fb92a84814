"""Building a result in its own argument, where bufferisation has built it aside."""

import math
from collections.abc import Sequence

from xdsl.ir import BlockArgument, Operation, OpResult
from xdsl.rewriter import Rewriter

from vkrun.compilers.mlir import ir

_RESHAPES = "memref.expand_shape", "memref.collapse_shape"


def build_in_place(function: Operation, targets: Sequence[int]) -> None:
    """MLIR cannot see through a reshape or a concatenation at the end of a model.

    The arguments at `targets` only receive tensors, so they overlap nothing.
    """
    for copy in [op for op in ir.children_of(function) if ir.name_of(op) == "memref.copy"]:
        source, target = copy.operands
        while isinstance(source, OpResult) and ir.name_of(source.op) in _RESHAPES:
            source = source.op.operands[0]
        users = {ir.name_of(use.operation) for use in target.uses if use.operation is not copy}
        shape = ir.shape_of(source.type)
        if (
            isinstance(target, BlockArgument)
            and target.index in targets
            and users <= {"func.return"}
            and isinstance(source, OpResult)
            and ir.name_of(source.op) == "memref.alloc"
            and source.op.parent is copy.parent
            and ir.DYNAMIC not in shape + ir.shape_of(target.type)
            and _is_last_to_write(copy)
        ):
            strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
            numbers: dict[str, Sequence[int]] = {
                "static_offsets": [0],
                "static_sizes": shape,
                "static_strides": strides,
            }
            attributes = {key: _array("i64", x) for key, x in numbers.items()}
            attributes["operandSegmentSizes"] = _array("i32", [1, 0, 0, 0])
            view = ir.value_before(
                source.op, "memref.reinterpret_cast", [target], source.type, attributes
            )
            Rewriter.replace_op(source.op, [], [view])
            Rewriter.erase_op(copy)


def _is_last_to_write(copy: Operation) -> bool:
    """Only the copies of other results, which go to arguments, may follow."""
    op = copy.next_op
    while op and (
        ir.name_of(op) in ("memref.dealloc", "func.return")
        or (ir.name_of(op) == "memref.copy" and isinstance(op.operands[1], BlockArgument))
    ):
        op = op.next_op
    return op is None


def _array(element: str, numbers: Sequence[int]) -> str:
    listed = ", ".join(map(str, numbers))
    return f"array<{element}{': ' * bool(listed)}{listed}>"
