"""Zeroing the memory that a function may read before it has written it.

MLIR leaves the elements of a `tensor.empty` and of a `memref.alloc` undefined. Temporaries are kept
between calls, so those elements would be the data of an earlier call. Each allocation is therefore
filled with zeros, unless it is provably overwritten first.
"""

import math
from collections.abc import Sequence
from typing import Any

from xdsl.dialects import builtin
from xdsl.ir import Block, Operation, OpResult, SSAValue, Use
from xdsl.rewriter import InsertPoint, Rewriter

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.analysis import coverage, destinations
from vkrun.compilers.mlir.analysis.coverage import Box
from vkrun.compilers.mlir.ir import foreign_syntax
from vkrun.compilers.mlir.ir.writer import listed

_EMPTY_TENSORS = "tensor.empty", "bufferization.alloc_tensor"
_ALLOCATIONS = "memref.alloc", "memref.alloca", "gpu.alloc"
# Inside these, uninitialised memory is the kernel's own fault, which the sanitizer finds.
_KERNELS = "gpu.launch", "gpu.module", "scf.parallel", "scf.forall", "affine.parallel"
_SHAPE_ONLY = "tensor.dim", "memref.dim", "memref.dealloc", "gpu.dealloc"
_WHOLE_VIEWS = {
    f"{dialect}.{name}"
    for dialect in ("tensor", "memref")
    for name in ("cast", "expand_shape", "collapse_shape")
}
# These write all of their `outs` without reading it, and have no body that would show so.
_OVERWRITING = "linalg.softmax", "linalg.pack", "linalg.unpack", foreign_syntax.ATTENTION


def zero_unwritten(module: Operation) -> list[str]:
    """Zero the tensors and memrefs that may be read first, and return a warning for plain reads."""
    for op in _temporaries(module):
        if not _is_overwritten_first(op):
            _fill_with_zeros(op)
    return zero_unwritten_tensors(module)


def zero_unwritten_tensors(module: Operation) -> list[str]:
    """Do the same for tensors alone, since the memrefs of a host program are its own to manage."""
    warnings: list[str] = []
    for op in _empty_tensors(module):
        if _may_be_read(op.results[0], []):
            warnings += (
                f"{ir.where(use.operation)}: this op reads a tensor.empty. vkrun gives it zeros, "
                "but MLIR leaves its elements undefined: fill it first"
                for use in op.results[0].uses
                if _is_read_by_body(use)
            )
            _fill_with_zeros(op)
    return warnings


def zero_everything(module: Operation) -> None:
    """Zero every allocation with no proof, so that the reference can judge the proofs."""
    for op in [*_temporaries(module), *_empty_tensors(module)]:
        _fill_with_zeros(op)


def _empty_tensors(module: Operation) -> list[Operation]:
    found = ir.find(module, *_EMPTY_TENSORS)
    return [op for op in found if _has_elements(op) and not any(map(ir.is_tensor, op.operands))]


def _temporaries(module: Operation) -> list[Operation]:
    """Return the allocations outside kernels, and outside the functions that only kernels call."""
    kernels = ir.find(module, *_KERNELS, "linalg.generic")
    inside = {op for kernel in kernels for op in ir.reached(kernel)}
    calls = [op for op in ir.find(module, "func.call") if op not in inside]
    inside -= {op for call in calls for op in ir.reached(call)}
    inside |= {op for kernel in kernels for op in kernel.walk()}
    return [op for op in ir.find(module, *_ALLOCATIONS) if _has_elements(op) and op not in inside]


def _has_elements(op: Operation) -> bool:
    return 0 not in ir.shape_of(op.results[0].type)


def _may_be_read(tensor: SSAValue, written: Sequence[Box]) -> bool:
    """Whether the undefined part of a tensor may be read. The boxes in `written` are defined."""
    waiting = [(tensor, written)]  # A model may chain more updates than Python can recurse over.
    while waiting:
        tensor, written = waiting.pop()
        if coverage.is_complete(written, ir.shape_of(tensor.type)):
            continue
        for use in tensor.uses:
            if _is_update(use):
                if (boxes := _boxes_written(use, [])) is None or not use.operation.results:
                    return True
                waiting.append((_updated(use), [*written, *boxes]))
            elif _may_read(use):
                return True
    return False


def _may_read(use: Use) -> bool:
    """Whether a use that is no update may read the elements of an undefined tensor."""
    op, name = use.operation, ir.name_of(use.operation)
    if name in _WHOLE_VIEWS or name == "tensor.extract_slice":
        return _may_be_read(op.results[0], [])
    return not (name in _SHAPE_ONLY or _overwrites(use) or _is_ignored_input(use))


def _is_update(use: Use) -> bool:
    """Whether the op gives a new version of the tensor, in which some parts may be as they were."""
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
    handing_on = body.last_op, _updated(use).index
    version: SSAValue = tensor
    while True:  # Each turn follows the tensor through one more update in the loop's body.
        updates = [*filter(_is_update, version.uses)]
        others = [x for x in version.uses if x not in updates]
        if any(_may_read(x) for x in others if (x.operation, x.index) != handing_on):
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
            is_handed_on = any((x.operation, x.index) == handing_on for x in others)
            return boxes if is_handed_on or ir.name_of(op) == "scf.forall" else []
        if any((x.operation, x.index) == handing_on for x in others):
            return None
        version = _updated(updates[0])


def _is_overwritten_first(allocation: Operation) -> bool:
    """Whether one op writes all of a new memref before any other can touch it."""
    views, op = {allocation.results[0]}, allocation.next_op
    while op is not None:
        uses = [
            use
            for view in views
            for use in view.uses
            if ir.name_of(use.operation) not in _SHAPE_ONLY
            and views.isdisjoint(use.operation.results)
        ]
        own = [use for use in uses if op.is_ancestor(use.operation)]
        if own and ir.name_of(op) in _WHOLE_VIEWS:
            views.add(op.results[0])
        elif own and ir.name_of(op) == "scf.for" and len(own) == len(uses) and not op.results:
            op = ir.body_of(op).first_op  # If the loop never runs, nothing reads it either.
            continue
        elif own:
            return all(use.operation is op and _overwrites(use) for use in own)
        op = op.next_op
    return True


def _overwrites(use: Use) -> bool:
    """Whether an op writes every element of an operand, and reads none of them."""
    op, name = use.operation, ir.name_of(use.operation)
    if name in ("memref.copy", "bufferization.materialize_in_destination"):
        return use.index == 1
    if name in ("gpu.memcpy", "gpu.memset"):
        return use.index == len(op.operands) - 2
    if name == "memref.store":
        return use.index == 1 and math.prod(ir.shape_of(op.operands[1].type)) == 1
    if name == foreign_syntax.SCAN:
        return use.index == 1
    if name in _OVERWRITING:
        return use.index in destinations.outs_of(op)
    if not (name.startswith("linalg.") and op.regions) or _is_read_by_body(use):
        return False
    if name != "linalg.generic":  # A named op that ignores its `outs` is an elementwise one.
        return use.index == len(op.operands) - 1 and name != "linalg.reduce"
    loops = ir.get(op, "indexing_maps")[use.index]
    axes = ir.dimensions_of(loops)
    is_permutation = len(axes) == loops.num_dims and {*axes} == {*range(len(axes))}
    return is_permutation and use.index >= ir.get(op, "operandSegmentSizes")[0]


def _is_ignored_input(use: Use) -> bool:
    """Whether an operand is only there to give a `linalg.generic` the extent of a loop."""
    op = use.operation
    is_input = ir.name_of(op) == "linalg.generic" and use.index not in destinations.outs_of(op)
    return is_input and not _is_read_by_body(use)


def _is_read_by_body(use: Use) -> bool:
    op = use.operation
    if not (ir.name_of(op).startswith("linalg.") and op.regions):
        return False
    return any(element.first_use for element in ir.body_of(op).args[use.index :][:1])


def _fill_with_zeros(allocation: Operation) -> None:
    array: Any = allocation.results[0]
    item, rank, uses = array.type.element_type, len(ir.shape_of(array.type)), [*array.uses]
    zero = "0.0" if ir.is_float(element := ir.element_of(item)) else "0"
    name, value = "arith.constant", f"{zero} : {element}"
    if isinstance(item, builtin.ComplexType):
        name, value = "complex.constant", f"[{value}, {value}]"
    elif isinstance(item, builtin.VectorType):
        value = f"dense<{zero}> : {item}"
    place = allocation.location
    constant = ir.create(name, (), [item], {"value": value}, location=place)
    body = Block([constant, ir.create("linalg.yield", constant.results)], arg_types=[item])
    loops = listed([f"d{axis}" for axis in range(rank)])
    attributes = {
        "indexing_maps": f"[affine_map<({loops}) -> ({loops})>]",
        "iterator_types": f"[{listed(['#linalg.iterator_type<parallel>'] * rank)}]",
        "operandSegmentSizes": "array<i32: 0, 1>",
    }
    results = [array.type] * ir.is_tensor(array)
    fill = ir.create("linalg.generic", [array], results, attributes, [body], place)
    Rewriter.insert_op(fill, InsertPoint.after(allocation))
    for use in uses if results else ():
        use.operation.operands[use.index] = fill.results[0]
