"""What a function on tensors needs on either side of MLIR's fusion and bufferisation."""

from typing import Any

from xdsl.dialects import builtin
from xdsl.ir import Operation, OpResult, SSAValue

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.analysis.destinations import origin_of
from vkrun.compilers.mlir.ir import assertions

# The dialects that may work on tensors.
_DIALECTS = {
    *("arith", "bufferization", "builtin", "cf", "func", "linalg", "math", "scf", "tensor", "ub"),
    "vector",
}


def check_dialects(function: Operation) -> None:
    """Bufferisation says only that some op was left over, without naming it."""
    for op in ir.reached(function):
        name, types = ir.name_of(op), (*op.operand_types, *op.result_types)
        on_tensors = any(isinstance(each, builtin.TensorType) for each in types)
        if on_tensors and name.partition(".")[0] not in _DIALECTS:
            raise ir.refusal(op, "convert its dialect to linalg first, as --pipeline can")
        if any("sparse_tensor" in str(getattr(each, "encoding", "")) for each in types):
            raise ir.refusal(op, "sparse tensors are not supported")


def carry_in_place(module: Operation) -> None:
    """Bufferisation refuses a loop whose next tensor is not in the memory of the last one."""
    for loop in [op for op in module.walk() if ir.name_of(op) == "scf.for"]:
        body = ir.body_of(loop)
        terminator: Any = body.last_op
        for new, old in zip(terminator.operands, body.args[1:], strict=True):
            if ir.is_tensor(new) and origin_of(new) is not old:
                assert_same_shape(new, old, assertions.RESIZED, terminator)
        terminator.operands = [
            materialised(new, old, terminator) if isinstance(new.type, builtin.TensorType) else new
            for new, old in zip(terminator.operands, body.args[1:], strict=True)
        ]


def read_only_inputs(module: Operation) -> None:
    """Give an elementwise op that reads its `outs` those tensors as inputs too.

    MLIR's elementwise fusion otherwise repeats its update for every step of a larger consumer.
    """
    for op in [op for op in module.walk() if ir.name_of(op) == "linalg.generic" and op.results]:
        if set(ir.get(op, "iterator_types")) - {"parallel"}:
            continue
        body, maps = ir.body_of(op), [*map(builtin.AffineMapAttr, ir.get(op, "indexing_maps"))]
        inputs, outputs = ir.segments(op, list(zip(op.operands, maps, body.args, strict=True)))
        for tensor, map_, element in outputs:
            if element.first_use:
                element.replace_all_uses_with(body.insert_arg(element.type, len(inputs)))
                inputs.append((tensor, map_, element))
        op.operands = [tensor for tensor, _, _ in inputs + outputs]
        op.properties["indexing_maps"] = builtin.ArrayAttr(map_ for _, map_, _ in inputs + outputs)
        op.properties["operandSegmentSizes"] = ir.attribute(
            f"array<i32: {len(inputs)}, {len(outputs)}>"
        )


def allow_fusing_in_contractions(module: Operation) -> None:
    """Flag the product and the sum of each contraction, before fusion adds ops to its body."""
    for op in ir.find(module, "linalg.generic"):
        steps = [each for each in ir.children_of(op)[:-1] if ir.name_of(each) != "arith.extf"]
        is_product = [*map(ir.name_of, steps)] == ["arith.mulf", "arith.addf"]
        if is_product and "reduction" in ir.get(op, "iterator_types"):
            for each in steps:
                if ir.get(each, "fastmath", "none") == "none":
                    each.properties["fastmath"] = ir.attribute("#arith.fastmath<contract>")


def assert_same_shape(tensor: SSAValue, target: SSAValue, message: str, before: Operation) -> None:
    """Bufferisation assumes that dynamic sizes agree. The message may name the axis as {0}."""
    dim = "tensor.dim" if ir.is_tensor(target) else "memref.dim"
    for axis, size in enumerate(ir.shape_of(tensor.type)):
        if size == ir.DYNAMIC:
            number = ir.index_before(before, axis)
            sides = [("tensor.dim", tensor), (dim, target)]
            sizes = [ir.value_before(before, name, [x, number], "index") for name, x in sides]
            equal = ir.value_before(before, "arith.cmpi", sizes, "i1", {"predicate": "0"})
            said = builtin.StringAttr(message.replace("{0}", str(axis)))
            ir.insert_before(before, ir.create("cf.assert", [equal], (), {"msg": said}))


def materialised(value: SSAValue, target: SSAValue, before: Operation) -> SSAValue:
    """Return a tensor with the same elements, which bufferisation will put in a target's memory."""
    # A loop that already updates the target needs no such op, and MLIR would report a conflict.
    from_loop = isinstance(value, OpResult) and ir.name_of(value.op).startswith("scf.for")
    if value is target or (from_loop and origin_of(value) is target):
        return value
    op = ir.create("bufferization.materialize_in_destination", [value, target], [value.type])
    ir.insert_before(before, op)
    return op.results[0]
