"""Deciding which argument of a call receives each result of a function.

Tensors are values, so a result normally gets a new, trailing argument. The exception is a
destination: a tensor argument that the function uses only as the `outs` of linalg ops, directly or
through slices and loops. The caller has provided it to be written, so it is written in place.
"""

from collections.abc import Iterable
from typing import Any

from xdsl.dialects import builtin
from xdsl.ir import BlockArgument, Operation, OpResult, SSAValue, Use

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.ir import foreign_syntax
from vkrun.executable.function import Result

# Attributes of a function. They record what it was as written, since passes change its ops.
_DESTINATIONS = "vkrun.destinations"  # The positions of its destinations and memrefs.
_UPDATES = "vkrun.updates"  # For each result, the argument that it is a new version of, or -1.
WHOLE_VIEW = "vkrun.whole"  # It marks a view that shows all of a result's argument.
# The operand that an op updates to give its result.
_UPDATED_OPERAND = {
    "tensor.cast": 0,
    "tensor.insert": 1,
    "tensor.insert_slice": 1,
    "vector.transfer_write": 1,
    "bufferization.materialize_in_destination": 1,
}
_SLICE_INSERTIONS = "tensor.insert_slice", "tensor.parallel_insert_slice"


def mark(module: Operation) -> None:
    """Record the destinations of each function, before any of its linalg ops is split up."""
    for function in filter(_has_one_block, ir.children_of(module)):
        if _DESTINATIONS not in function.attributes:
            function.attributes[_DESTINATIONS] = _array(
                each.index
                for each in ir.body_of(function).args
                if ir.is_memref(each) or (ir.is_tensor(each) and _is_destination(each))
            )


def carry_over(before: Operation, after: Operation) -> None:
    """Make each result go where it went before the user's passes, so that a call stays the same."""
    mark(before)
    old = {ir.get(op, "sym_name"): op for op in ir.children_of(before) if _has_one_block(op)}
    for function in filter(_has_one_block, ir.children_of(after)):
        earlier = old.get(ir.get(function, "sym_name"))
        if earlier and _counts(earlier) == _counts(function):
            results = results_of(earlier)
            updates = (-1 if each.updates is None else each.updates for each in results)
            function.attributes[_UPDATES] = _array(updates)
            in_place = (each.argument for each in results if each.is_in_place)
            function.attributes[_DESTINATIONS] = _array(in_place)


def results_of(function: Operation) -> list[Result]:
    """Return where each result of a marked function goes. Their sizes are left empty."""
    body, terminator = ir.body_of(function), ir.terminator_of(function)
    recorded, destinations = ir.get(function, _UPDATES), ir.get(function, _DESTINATIONS, ())
    results: list[Result] = []
    for number, value in enumerate(terminator.operands):
        origin: SSAValue | None = origin_of(value)
        if recorded is not None:
            origin = body.args[recorded[number]] if recorded[number] >= 0 else None
        updates = next((x.index for x in body.args if x is origin and _is_alike(x, value)), None)
        if updates in (each.updates for each in results):
            updates = None  # One argument cannot receive two results.
        if updates is not None and updates in destinations:
            results.append(Result(updates, updates))
        else:
            trailing = sum(not each.is_in_place for each in results)
            results.append(Result(len(body.args) + trailing, updates))
    return results


def trailing_arguments(function: Operation) -> dict[str, Any]:
    """Return the name and the type of each argument that only receives a result."""
    values = ir.terminator_of(function).operands
    return {
        f"result{number}" if values[1:] else "result": (
            value.type if ir.is_array(value) else builtin.MemRefType(value.type, [])
        )
        for number, (value, result) in enumerate(zip(values, results_of(function), strict=True))
        if not result.is_in_place
    }


def returned_sizes(function: Operation) -> list[SSAValue]:
    """Return the dynamic sizes of its trailing arguments, which a bufferised function returns."""
    return [value for value in ir.terminator_of(function).operands if not ir.is_array(value)]


def copied_arguments(op: Operation) -> list[int]:
    """Return the positions of two arguments if the op copies all of one to the other, else none."""
    if ir.name_of(op) != "memref.copy":
        return []
    ends = [
        x.op.operands[0] if isinstance(x, OpResult) and WHOLE_VIEW in x.op.attributes else x
        for x in op.operands
    ]
    positions = [x.index for x in ends if isinstance(x, BlockArgument) and x.block is op.parent]
    return positions if len(positions) == 2 else []


def outs_of(op: Operation) -> range:
    """Return the positions of the `outs` operands of a linalg op on tensors. Others have none."""
    name, count = ir.name_of(op), len(op.operands)
    if name in ("linalg.pack", "linalg.unpack"):
        return range(1, 2)
    is_linalg = name.startswith("linalg.") or name == foreign_syntax.ATTENTION
    return range(count - len(op.results) * is_linalg, count)


def carried_argument(use: Use) -> BlockArgument | None:
    """Return the argument that stands for a use inside a loop, if it is an initial value of one."""
    loop, from_end = use.operation, use.index - len(use.operation.operands)
    is_carried = ir.name_of(loop) in ("scf.for", "scf.forall") and -from_end <= len(loop.results)
    return ir.body_of(loop).args[from_end] if is_carried else None


def origin_of(value: SSAValue) -> SSAValue:
    """Return the value that this one is an updated version of, or else the value itself."""
    while isinstance(value, OpResult):
        op, name = value.op, ir.name_of(value.op)
        if name in _UPDATED_OPERAND:
            value = op.operands[_UPDATED_OPERAND[name]]
        elif name.startswith(("linalg.", "scf.for")) and op.operands:
            value = op.operands[value.index - len(op.results)]
        elif name == "func.call" and _has_one_block(callee := _callee(op)):
            origin = origin_of(ir.terminator_of(callee).operands[value.index])
            if not isinstance(origin, BlockArgument):
                break
            value = op.operands[origin.index]
        else:
            break
    return value


def _is_destination(argument: SSAValue) -> bool:
    """Return whether a tensor is used as `outs` only, through slices, loops and calls."""
    waiting, seen, is_written = [argument], set[SSAValue](), False
    while waiting:
        if (tensor := waiting.pop()) in seen:
            continue
        seen.add(tensor)
        for use in tensor.uses:
            op, name = use.operation, ir.name_of(use.operation)
            if use.index in outs_of(op):
                is_written = True
            elif name in ("tensor.extract_slice", "tensor.cast"):
                waiting.append(op.results[0])
            elif carried := carried_argument(use):
                waiting.append(carried)
            elif name == "func.call" and _has_one_block(_callee(op)):
                waiting.append(ir.body_of(_callee(op)).args[use.index])
            elif name != "tensor.dim" and not _puts_back_a_slice(use):
                return False
    return is_written


def _puts_back_a_slice(use: Use) -> bool:
    """Return whether the use inserts into a tensor an updated slice of that same tensor."""
    if ir.name_of(use.operation) not in _SLICE_INSERTIONS or use.index != 1:
        return False
    tile, whole = use.operation.operands[:2]
    origin = origin_of(tile)
    return (
        origin is not tile
        and isinstance(origin, OpResult)
        and ir.name_of(origin.op) == "tensor.extract_slice"
        and origin.op.operands[0] is whole
    )


def _is_alike(a: SSAValue, b: SSAValue) -> bool:
    """Return whether two arrays have one type, apart from the layout that bufferisation may add."""
    kinds = [
        (type(x.type), ir.shape_of(x.type), ir.lanes_of(x.type), ir.element_of(x.type))
        for x in (a, b)
    ]
    return ir.is_array(a) and kinds[0] == kinds[1]


def _callee(call: Operation) -> Operation:
    return ir.lookup(call, ir.get(call, "callee"))


def _has_one_block(op: Operation) -> bool:
    return ir.name_of(op) == "func.func" and len(op.regions[0].blocks) == 1


def _counts(function: Operation) -> tuple[int, int]:
    type_ = ir.get(function, "function_type")
    return len(type_.inputs), len(type_.outputs)


def _array(numbers: Iterable[int]) -> Any:
    return ir.attribute(f"[{', '.join(map(str, numbers))}]")
