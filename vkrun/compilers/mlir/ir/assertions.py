"""Inserting the `cf.assert` ops that check sizes, and the messages that later stages share."""

from xdsl.dialects import builtin
from xdsl.ir import Operation, SSAValue

from vkrun.compilers.mlir import ir

MARK = "vkrun.size_check"  # A kernel may leave out an assertion with this, if the host proves it.
OPERANDS_DISAGREE = "the operands of an op disagree on a size"
RESIZED = "a tensor cannot change its size in a loop or a branch"


def slice_message(axis: int) -> str:
    return f"a slice leaves dimension {axis} of its source"


def assert_same_shape(place: Operation, tensor: SSAValue, target: SSAValue, message: str) -> None:
    """Assert that two arrays have the same dynamic sizes. The message may name the axis as {0}.

    Bufferisation assumes so when it puts a tensor in the memory of another.
    """
    for axis, size in enumerate(ir.shape_of(tensor.type)):
        if size == ir.DYNAMIC:
            number = ir.index_before(place, axis)
            sizes = [ir.size_before(place, each, number) for each in (tensor, target)]
            equal = ir.compare_before(place, "eq", *sizes)
            said = builtin.StringAttr(message.replace("{0}", str(axis)))
            ir.insert_before(place, ir.create("cf.assert", [equal], (), {"msg": said}))
