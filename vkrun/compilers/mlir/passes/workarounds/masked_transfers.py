"""Respelling the masked vector transfers on tensors, which MLIR 22 folds or bufferises wrongly."""

from xdsl.ir import Operation
from xdsl.rewriter import Rewriter

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.passes.manager import CompilationUnit


def protect(unit: CompilationUnit) -> None:
    """Give each masked write its mask as an operand, and each masked transfer opaque indices."""
    for op in ir.find(unit.module, "vector.mask"):
        _move_mask_into_write(op)
    transfers = ir.find(unit.module, "vector.transfer_read", "vector.transfer_write")
    for number, op in enumerate(transfers):
        _make_indices_opaque(op, number)


def _move_mask_into_write(mask: Operation) -> None:
    """Take a write out of its `vector.mask`, where bufferisation refuses to copy its tensor."""
    write, *_ = ir.children_of(mask)
    if ir.name_of(write) == "vector.transfer_write" and write.results:
        ir.detach(write)
        *counts, _ = ir.get(write, "operandSegmentSizes")
        write.operands = [*write.operands, mask.operands[0]]
        write.properties["operandSegmentSizes"] = ir.array("i32", [*counts, 1])
        Rewriter.replace_op(mask, write)


def _make_indices_opaque(op: Operation, number: int) -> None:
    """Add a zero that cannot be folded to each index of a masked transfer on a tensor.

    Folds and bufferisation overlook the mask of a transfer that seems to cover its tensor, and
    they need constant indices to think so. The number keeps `cse` from merging two such zeros.
    """
    *_, indices, masks = groups = ir.segments(op, range(len(op.operands)))
    indices = groups[1] if ir.name_of(op) == "vector.transfer_read" else indices
    parent = op.parent_op()
    place = parent if parent and ir.name_of(parent) == "vector.mask" else op
    if (masks or place is not op) and any(map(ir.is_tensor, op.operands)):
        bits = ir.value_before(place, "index.sizeof", (), "index", {"vkrun.unique": str(number)})
        zero = ir.arith_before(place, "shrui", bits, 16)
        for each in indices:
            op.operands[each] = ir.arith_before(place, "addi", op.operands[each], zero)
