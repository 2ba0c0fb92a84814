"""Whether the elements of a new tensor or memref, which are undefined, may be read."""

import math

from xdsl.ir import Operation, OpResult, SSAValue, Use

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.analysis import coverage, destinations
from vkrun.compilers.mlir.analysis.coverage import Box
from vkrun.compilers.mlir.ir import foreign_syntax

_SHAPE_ONLY = "tensor.dim", "memref.dim", "memref.dealloc", "gpu.dealloc"
_WHOLE_VIEWS = {
    f"{dialect}.{name}"
    for dialect in ("tensor", "memref")
    for name in ("cast", "expand_shape", "collapse_shape")
}
# These write all of their `outs` without reading it, and have no body that would show so.
_OVERWRITING = "linalg.softmax", "linalg.pack", "linalg.unpack", foreign_syntax.ATTENTION


def may_be_read(tensor: SSAValue) -> bool:
    """Return whether an element of an undefined tensor may be read before it is written."""
    return _may_read_any([(use, []) for use in tensor.uses])


def _may_read_any(waiting: list[tuple[Use, list[Box]]]) -> bool:
    """Return whether one of these uses of a tensor leads to a read outside the boxes beside it.

    It keeps a work list, since a model may chain more ops than Python can recurse over.
    """
    while waiting:
        use, written = waiting.pop()
        op, name = use.operation, ir.name_of(use.operation)
        if _is_update(use):
            if (boxes := _boxes_written(use, [])) is None or not op.results:
                return True
            updated, written = _updated(use), [*written, *boxes]
            if not coverage.is_complete(written, ir.shape_of(updated.type)):
                waiting += [(each, written) for each in updated.uses]
        elif name in _WHOLE_VIEWS or name == "tensor.extract_slice":
            if 0 not in ir.shape_of(op.results[0].type):
                waiting += [(each, []) for each in op.results[0].uses]
        elif not (name in _SHAPE_ONLY or _overwrites(use) or _is_ignored_input(use)):
            return True
    return False


def _is_update(use: Use) -> bool:
    """Return whether the op gives a new version of the tensor, with some parts as they were."""
    is_target = use.index == 1 and ir.name_of(use.operation) in coverage.UPDATES
    return is_target or destinations.carried_argument(use) is not None


def _updated(use: Use) -> OpResult:
    op = use.operation
    return op.results[use.index - len(op.operands) if op.regions else 0]


def _boxes_written(use: Use, loops: list[Operation]) -> list[Box] | None:
    """Return what an update surely writes, or None for a loop that may also read the tensor."""
    op, tensor = use.operation, destinations.carried_argument(use)
    if tensor is None:
        box = coverage.box_of(op, loops)
        return [] if box is None else [box]
    body, boxes = ir.body_of(op), list[Box]()
    yielded = body.last_op, _updated(use).index
    version: SSAValue = tensor
    while True:  # Each turn follows the tensor through one more update in the loop's body.
        updates = [*filter(_is_update, version.uses)]
        others = [x for x in version.uses if x not in updates]
        if _may_read_any([(x, []) for x in others if (x.operation, x.index) != yielded]):
            return None
        for update in updates:
            inner = _boxes_written(update, [*loops, op])
            is_sequential = bool(update.operation.results)
            if inner is None or (
                is_sequential and (updates[1:] or update.operation.parent != body)
            ):
                return None
            boxes += inner
        if not (updates and updates[0].operation.results):
            is_yielded = any((x.operation, x.index) == yielded for x in others)
            return boxes if is_yielded or ir.name_of(op) == "scf.forall" else []
        if any((x.operation, x.index) == yielded for x in others):
            return None
        version = _updated(updates[0])


def is_overwritten_first(allocation: Operation) -> bool:
    """Return whether one op writes all of a new memref before any other can touch it."""
    uses, op = _uses_of_elements(allocation.results[0]), allocation.next_op
    while op is not None:
        own = [use for use in uses if op.is_ancestor(use.operation)]
        if own and ir.name_of(op) in _WHOLE_VIEWS:
            uses = [use for use in uses if use not in own] + _uses_of_elements(op.results[0])
        elif own and ir.name_of(op) == "scf.for" and len(own) == len(uses) and not op.results:
            op = ir.body_of(op).first_op  # If the loop never runs, nothing reads it either.
            continue
        elif own:
            return all(use.operation is op and _overwrites(use) for use in own)
        op = op.next_op
    return True


def _uses_of_elements(memref: SSAValue) -> list[Use]:
    return [use for use in memref.uses if ir.name_of(use.operation) not in _SHAPE_ONLY]


def _overwrites(use: Use) -> bool:
    """Return whether an op writes every element of an operand, and reads none of them."""
    op, name = use.operation, ir.name_of(use.operation)
    if name in ("memref.copy", "bufferization.materialize_in_destination"):
        return use.index == 1
    if name in ("gpu.memcpy", "gpu.memset"):
        return use.index == len(op.operands) - 2
    if name == "memref.store":
        return use.index == 1 and math.prod(ir.shape_of(op.operands[1].type)) == 1
    if name in foreign_syntax.SCANS:
        return use.index == 1
    if name in _OVERWRITING:
        return use.index in destinations.outs_of(op)
    if not (name.startswith("linalg.") and op.regions) or is_read_by_body(use):
        return False
    if name != "linalg.generic":  # A named op that ignores its `outs` is an elementwise one.
        return use.index == len(op.operands) - 1 and name != "linalg.reduce"
    loops = ir.get(op, "indexing_maps")[use.index]
    axes = ir.dimensions_of(loops)
    is_permutation = len(axes) == loops.num_dims and {*axes} == {*range(len(axes))}
    return is_permutation and use.index >= ir.get(op, "operandSegmentSizes")[0]


def _is_ignored_input(use: Use) -> bool:
    """Return whether an operand only gives a `linalg.generic` the extent of a loop."""
    op = use.operation
    is_input = ir.name_of(op) == "linalg.generic" and use.index not in destinations.outs_of(op)
    return is_input and not is_read_by_body(use)


def is_read_by_body(use: Use) -> bool:
    op = use.operation
    if not (ir.name_of(op).startswith("linalg.") and op.regions):
        return False
    return any(element.first_use for element in ir.body_of(op).args[use.index :][:1])
