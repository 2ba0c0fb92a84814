"""Making a function write each result into the argument that receives it."""

import math
from collections.abc import Sequence
from typing import Any

from xdsl.dialects import builtin
from xdsl.ir import BlockArgument, Operation, OpResult, SSAValue
from xdsl.rewriter import Rewriter

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.analysis import destinations
from vkrun.compilers.mlir.passes.bufferization import tensors

_RESHAPES = "memref.expand_shape", "memref.collapse_shape"


def to_arguments(function: Operation, copies_first: bool) -> list[int]:
    """Add the trailing arguments to a function on tensors, and write each result to its own.

    The function then returns its tensors, followed by the dynamic sizes of its trailing arguments.
    This returns the position of the argument for each of those tensors. With `copies_first`, every
    result is copied aside before any argument is overwritten.
    """
    body = ir.body_of(function)
    terminator: Any = body.last_op
    values, results = list(terminator.operands), destinations.results_of(function)
    trailing = destinations.trailing_arguments(function)
    names = dict(enumerate(trailing, len(body.args)))
    for type_ in trailing.values():
        body.insert_arg(type_, len(body.args))
    sizes = [
        size
        for value, result in zip(values, results, strict=True)
        if not result.is_in_place
        for size in _dynamic_sizes(value, terminator)
    ]
    if copies_first:
        values = [_copy_of(each, terminator) if ir.is_tensor(each) else each for each in values]
    in_place = [value for value, result in zip(values, results, strict=True) if result.is_in_place]
    returned: dict[BlockArgument, SSAValue] = {}
    saved: dict[SSAValue, SSAValue] = {}  # A repeated result is left to `copy_strays`.
    # Another result may be a destination's old value, so it is saved before any is overwritten.
    for value, result in sorted(zip(values, results, strict=True), key=lambda x: x[1].is_in_place):
        target = body.args[result.argument]
        if ir.is_tensor(value):
            if destinations.origin_of(value) is not target:
                name = f'"{names[target.index]}"' if target.index in names else "a destination"
                what = f"dimension {{0}} of {name} is not the size of the result"
                tensors.assert_same_shape(value, target, what, terminator)
            if result.is_in_place or value not in (*saved, *in_place):
                saved[value] = tensors.materialised(value, target, terminator)
            returned[target] = value
        else:
            name = "memref.copy" if ir.is_memref(value) else "memref.store"
            ir.insert_before(terminator, ir.create(name, [value, target]))
    terminator.operands = [*(saved[value] for value in returned.values()), *sizes]
    types = [value.type for value in body.args], [value.type for value in (*returned, *sizes)]
    function.properties["function_type"] = builtin.FunctionType.from_lists(*types)
    # Bufferisation would otherwise use an input as scratch memory.
    flags = (f"{{bufferization.writable = {str(x in returned).lower()}}}" for x in body.args)
    function.properties["arg_attrs"] = ir.attribute(f"[{', '.join(flags)}]")
    function.properties.pop("res_attrs", None)
    function.properties.pop("sym_visibility", None)
    return [target.index for target in returned]


def copy_strays(function: Operation, targets: list[int]) -> None:
    """Copy each result that bufferisation has left in a temporary into its target argument."""
    body = ir.body_of(function)
    terminator: Any = body.last_op
    for result, target in zip(terminator.operands, targets, strict=False):
        if result is not body.args[target]:
            ir.insert_before(terminator, ir.create("memref.copy", [result, body.args[target]]))


def build_in_place(function: Operation, targets: Sequence[int]) -> None:
    """Build each result in its own argument, where bufferisation has built it in a temporary.

    MLIR does that for a reshape, a concatenation, or an updated input. The arguments at `targets`
    only receive tensors, so they overlap nothing.
    """
    for copy in [op for op in ir.children_of(function) if ir.name_of(op) == "memref.copy"]:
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
    """The view keeps the allocation's own sizes, which the result's size is checked against."""
    rank = len(ir.shape_of(target.type))
    return _view("memref.subview", target, allocation, [0] * rank, [1] * rank)


def _view(
    name: str, target: SSAValue, allocation: Operation, offsets: list[int], strides: list[int]
) -> Operation:
    [type_], sizes = allocation.result_types, allocation.operands
    attributes = {
        "static_offsets": _array("i64", offsets),
        "static_sizes": _array("i64", ir.shape_of(type_)),
        "static_strides": _array("i64", strides),
        "operandSegmentSizes": _array("i32", [1, 0, len(sizes), 0]),
    }
    return ir.create(name, [target, *sizes], [type_], attributes)


def _dynamic_sizes(value: SSAValue, before: Operation) -> list[SSAValue]:
    name, source = "tensor.dim" if ir.is_tensor(value) else "memref.dim", _shape_source(value)
    return [
        ir.value_before(before, name, [source, ir.index_before(before, axis)], "index")
        for axis, size in enumerate(ir.shape_of(value.type))
        if size == ir.DYNAMIC
    ]


def _shape_source(value: SSAValue) -> SSAValue:
    """Return the earliest version of an array that has its rank.

    MLIR cannot trace a size back through a loop. It would build the result in its argument, and
    then take the size from there, whatever that is.
    """
    origin = destinations.origin_of(value)
    return origin if len(ir.shape_of(origin.type)) == len(ir.shape_of(value.type)) else value


def _copy_of(tensor: SSAValue, before: Operation) -> SSAValue:
    counts = {"operandSegmentSizes": "array<i32: 0, 1, 0>"}
    return ir.value_before(before, "bufferization.alloc_tensor", [tensor], tensor.type, counts)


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
