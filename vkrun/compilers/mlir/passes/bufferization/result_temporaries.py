"""Results that bufferisation builds in a temporary, and then copies into their argument.

MLIR does that for a reshape, a concatenation, or an updated input.
"""

import math

from xdsl.ir import BlockArgument, Operation, OpResult, SSAValue
from xdsl.rewriter import Rewriter

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.analysis import destinations
from vkrun.compilers.mlir.passes.manager import CompilationUnit

_RESHAPES = "memref.expand_shape", "memref.collapse_shape"


def eliminate(unit: CompilationUnit) -> None:
    """Build each such result in its trailing argument, which overlaps nothing, with no copy."""
    results = unit.signature.tensor_results()
    targets = [each.argument for each in results if not each.is_in_place]
    for copy in [
        op for op in ir.children_of(unit.entry_point()) if ir.name_of(op) == "memref.copy"
    ]:
        source, target = copy.operands
        while isinstance(source, OpResult) and ir.name_of(source.op) in _RESHAPES:
            source = source.op.operands[0]
        users = {ir.name_of(use.operation) for use in target.uses if use.operation is not copy}
        is_static = ir.DYNAMIC not in ir.shape_of(source.type) + ir.shape_of(target.type)
        if (
            isinstance(target, BlockArgument)
            and target.index in targets
            and users <= {"func.return", "memref.dim"}
            and isinstance(source, OpResult)
            and ir.name_of(source.op) == "memref.alloc"
            and source.op.parent is copy.parent
            and (is_static or source is copy.operands[0])
            and _is_last_to_write(copy)
        ):
            view = (_reinterpreted if is_static else _sliced)(target, source.op)
            view.attributes[destinations.WHOLE_VIEW] = ir.attribute("unit")
            ir.insert_before(source.op, view)
            Rewriter.replace_op(source.op, [], view.results)
            Rewriter.erase_op(copy)


def _reinterpreted(target: SSAValue, allocation: Operation) -> Operation:
    shape = ir.shape_of(allocation.result_types[0])
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return _view("memref.reinterpret_cast", target, allocation, [0], strides)


def _sliced(target: SSAValue, allocation: Operation) -> Operation:
    """Return a view with the allocation's own sizes, which the result's are checked against."""
    rank = len(ir.shape_of(target.type))
    return _view("memref.subview", target, allocation, [0] * rank, [1] * rank)


def _view(
    name: str, target: SSAValue, allocation: Operation, offsets: list[int], strides: list[int]
) -> Operation:
    [type_], sizes = allocation.result_types, allocation.operands
    attributes = {
        "static_offsets": ir.array("i64", offsets),
        "static_sizes": ir.array("i64", ir.shape_of(type_)),
        "static_strides": ir.array("i64", strides),
        "operandSegmentSizes": ir.array("i32", [1, 0, len(sizes), 0]),
    }
    return ir.create(name, [target, *sizes], [type_], attributes)


def _is_last_to_write(copy: Operation) -> bool:
    """Return whether nothing follows a copy but the copies of other results into arguments."""
    op = copy.next_op
    while op and (
        ir.name_of(op) in ("memref.dealloc", "func.return")
        or (ir.name_of(op) == "memref.copy" and isinstance(op.operands[1], BlockArgument))
    ):
        op = op.next_op
    return op is None
