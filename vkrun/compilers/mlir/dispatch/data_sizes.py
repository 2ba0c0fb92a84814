"""Sizes that only the device can compute, and the ops with which the host reads them back."""

from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch.linalg import nests

_VIEWS = "memref.subview", "memref.expand_shape", "memref.reinterpret_cast"


def sizes_of(op: Operation) -> Sequence[SSAValue]:
    """Return the operands of an op that the host must know, to allocate memory or choose a grid."""
    name = ir.name_of(op)
    if name in ("memref.alloc", "scf.parallel") and not (name == "scf.parallel" and op.results):
        return op.operands
    if name in _VIEWS and _reaches_linalg(op.results[0]):
        return op.operands[1:] if name == "memref.expand_shape" else ir.segments(op, op.operands)[2]
    return ()


def _reaches_linalg(memref: SSAValue) -> bool:
    users = [use.operation for use in memref.uses]
    return any(ir.name_of(op) in nests.NAMES for op in users) or any(
        _reaches_linalg(view) for op in users for view in op.results if ir.is_memref(view)
    )


def insert_read(value: SSAValue, place: Operation) -> tuple[Operation, SSAValue]:
    """Make `place` and all later ops take an integer through two new i64, and return those.

    The first is an op for a kernel, which stores its result. The second stands for what is read.
    """
    type_, later = ir.spelled(value.type), set[Operation]()
    op: Operation | None = place
    while op is not None:
        later.update(op.walk())
        op = op.next_op
    uses = [use for use in value.uses if use.operation in later]
    widen, narrow = ("index_cast",) * 2 if type_ == "index" else ("extsi", "trunci")
    wide = value if type_ == "i64" else ir.value_before(place, f"arith.{widen}", [value], "i64")
    ir.insert_before(place, stored := ir.create("arith.ori", [wide, wide], ["i64"]))
    read = ir.value_before(place, "arith.ori", [*stored.results] * 2, "i64")
    new = read if type_ == "i64" else ir.value_before(place, f"arith.{narrow}", [read], type_)
    for use in uses:
        use.operation.operands[use.index] = new
    return stored, read
