"""Concatenations with an empty part. MLIR 22 refuses to insert one at the very end of a tensor."""

from xdsl.dialects import builtin
from xdsl.rewriter import Rewriter

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.passes.manager import CompilationUnit


def allow_empty_parts(unit: CompilationUnit) -> None:
    """Drop the parts that are surely empty. If the last may be, make the result's size dynamic."""
    for op in ir.find(unit.module, "tensor.concat"):
        axis, type_ = ir.get(op, "dim"), op.results[0].type
        assert isinstance(type_, builtin.TensorType)
        parts = [x for x in op.operands if ir.shape_of(x.type)[axis] != 0] or [op.operands[0]]
        shape = [*type_.get_shape()]
        if ir.shape_of(parts[-1].type)[axis] == ir.DYNAMIC:
            shape[axis] = ir.DYNAMIC
        loose = builtin.TensorType(type_.element_type, shape, type_.encoding)
        joined = parts[0]
        if parts[1:]:
            joined = ir.value_before(op, "tensor.concat", parts, loose, op.properties)
        if joined.type != type_:
            joined = ir.value_before(op, "tensor.cast", [joined], type_)
        Rewriter.replace_op(op, [], [joined])
