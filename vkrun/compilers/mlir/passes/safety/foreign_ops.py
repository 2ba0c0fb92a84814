"""Verifying the scans, scatters and sorts of exporters. MLIR does not know them, so it has not."""

from collections.abc import Sequence

from xdsl.ir import Attribute, Operation, SSAValue

from vkrun.base.errors import printable
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.ir import assertions, foreign_syntax
from vkrun.compilers.mlir.passes.manager import CompilationUnit

_KNOWN = {"dimension", "inclusive", "dimension_map", "unique_indices"}
_KNOWN |= {"operandSegmentSizes", "op_name__"}  # MLIR adds the first, and xDSL the second.
_Axis = tuple[SSAValue, int]


def verify(unit: CompilationUnit) -> None:
    """Refuse a malformed op, and assert that the dynamic sizes of the others agree."""
    verifiers = {"scan": _scan, "scatter": _scatter, "sort": _sort, "topk": _topk}
    for op in ir.find(unit.module, *foreign_syntax.WITH_COMBINERS):
        for name in {*op.attributes, *op.properties} - _KNOWN:
            if "." not in name:  # The others are other dialects' annotations.
                raise ir.refusal(op, f"vkrun does not know its attribute {printable(name)}")
        outs = [*op.operand_types][len(op.operands) - len(op.results) :]
        if not (outs and all(map(ir.is_tensor, op.operands))) or outs != [*op.result_types]:
            raise ir.refusal(op, "it needs tensors, and a result like each of its outs")
        verifiers[ir.name_of(op).partition(".")[2]](op)


def _scan(op: Operation) -> None:
    if (len(op.operands), len(op.results)) != (3, 2):
        raise ir.refusal(op, "it takes one tensor, and two outs that its results are like")
    source, out, initial = op.operands
    axis = _dimension_of(op)
    _require_equal(op, _axes(source), _axes(out))
    _require_equal(op, _axes(source, but=axis), _axes(initial))
    if not _item(source) == _item(out) == _item(initial):
        raise ir.refusal(op, "its tensors must have one element type")
    _require_region(op, [_item(source)] * 2, _item(source))


def _scatter(op: Operation) -> None:
    if (len(op.operands), len(op.results)) != (3, 1):
        raise ir.refusal(op, "it takes updates and indices, and one tensor as its outs")
    updates, indices, into = op.operands
    indexed, rank = ir.get(op, "dimension_map"), len(_axes(into))
    if not (isinstance(indexed, list) and indexed) or len(indexed) != sum(
        axis in indexed for axis in range(rank)
    ):
        raise ir.refusal(op, "its dimension_map must name different dimensions of its outs")
    batch, shape = batch_rank(op), ir.shape_of(indices.type)
    if not ir.spelled(_item(indices)).startswith("i") or (shape[batch:] or (1,)) != (len(indexed),):
        raise ir.refusal(op, "its indices must have an integer for each entry of dimension_map")
    window = len(_axes(updates)) - batch
    if batch < 0 or not 0 <= window <= rank or not {*range(rank - window)} <= {*indexed}:
        raise ir.refusal(op, "its updates must have a batch, and then a slice of its outs")
    _require_equal(op, _axes(updates)[:batch], _axes(indices)[:batch])
    for part, whole in zip(_axes(updates)[batch:], _axes(into)[rank - window :], strict=True):
        _require(op, "sle", part, whole)
    if _item(updates) != _item(into):
        raise ir.refusal(op, "its updates and its outs must have one element type")
    _require_region(op, [_item(into)] * 2, _item(into))


def batch_rank(scatter: Operation) -> int:
    """Return how many leading dimensions of a scatter's updates and indices number the updates."""
    if ir.name_of(scatter).startswith("tm_tensor."):
        return 1
    updates, _, into = (len(_axes(each)) for each in scatter.operands)
    return updates - into + len(ir.get(scatter, "dimension_map"))


def _sort(op: Operation) -> None:
    if len(op.operands) != len(op.results):
        raise ir.refusal(op, "it takes only outs")
    _dimension_of(op)
    for other in op.operands[1:]:
        _require_equal(op, _axes(op.operands[0]), _axes(other))
    _require_region(op, [_item(x) for x in op.operands for _ in range(2)], ir.attribute("i1"))


def _topk(op: Operation) -> None:
    if len(op.operands) not in (3, 4) or len(op.results) != 2:
        raise ir.refusal(op, "it takes values and maybe their indices, and outs for both")
    source, *given, values, indices = op.operands
    axis = _dimension_of(op)
    for a, b in (values, indices), *((source, each) for each in given):
        _require_equal(op, _axes(a), _axes(b))
    _require_equal(op, _axes(source, but=axis), _axes(values, but=axis))
    kinds = {ir.spelled(_item(each)) for each in (*given, indices)}
    if _item(source) != _item(values) or kinds not in ({"i32"}, {"i64"}):
        raise ir.refusal(op, "its values must have one type, and its indices i32 or i64")
    if len(_axes(source)) != len(_axes(values)):
        raise ir.refusal(op, "the shapes of its operands disagree")
    _require_region(op, [_item(source)] * 2, ir.attribute("i1"))


def _item(tensor: SSAValue) -> Attribute:
    return tensor.type.element_type  # type: ignore[attr-defined, no-any-return]


def _axes(tensor: SSAValue, but: int | None = None) -> list[_Axis]:
    return [(tensor, axis) for axis in range(len(ir.shape_of(tensor.type))) if axis != but]


def _dimension_of(op: Operation) -> int:
    axis: int = ir.get(op, "dimension")
    if axis not in range(len(_axes(op.operands[0]))):
        raise ir.refusal(op, "it needs a dimension that its tensors have")
    return axis


def _require_equal(op: Operation, one: Sequence[_Axis], other: Sequence[_Axis]) -> None:
    if len(one) != len(other):
        raise ir.refusal(op, "the shapes of its operands disagree")
    for a, b in zip(one, other, strict=True):
        _require(op, "eq", a, b)


def _require(op: Operation, predicate: str, *axes: _Axis) -> None:
    """Compare two sizes, with "eq" or "sle": now if both are static, and else in each call."""
    a, b = (ir.shape_of(tensor.type)[axis] for tensor, axis in axes)
    if ir.DYNAMIC in (a, b):
        holds = ir.compare_before(op, predicate, *(ir.size_before(op, *each) for each in axes))
        message = {"msg": f'"{assertions.OPERANDS_DISAGREE}"'}
        ir.insert_before(op, ir.create("cf.assert", [holds], (), message))
    elif a > b or (a < b and predicate == "eq"):
        raise ir.refusal(op, "the shapes of its operands disagree")


def _require_region(op: Operation, taken: Sequence[Attribute], given: Attribute) -> None:
    body = ir.body_of(op) if op.regions else None
    found = [*body.arg_types, *body.last_op.operand_types] if body and body.last_op else []
    if found != [*taken, given]:
        types = ", ".join(map(str, taken))
        raise ir.refusal(op, f"its region must take ({types}), and yield one {given}")
