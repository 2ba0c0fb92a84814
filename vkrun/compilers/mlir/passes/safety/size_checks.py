"""Assertions for the sizes that an op states, and that MLIR believes without a check.

They are added before any pass runs, since a fold may remove the op and keep its claim.
"""

import functools
from collections.abc import Callable, Iterable, Sequence

from xdsl.dialects import builtin
from xdsl.ir import Operation, SSAValue

from vkrun.base import integers
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.ir import assertions
from vkrun.compilers.mlir.passes.manager import CompilationUnit

_PARALLEL = "linalg.", "tensor.", "gpu.", "scf.forall", "scf.parallel"

Size = SSAValue | int


def insert(unit: CompilationUnit) -> None:
    """Put assertions in front of each op whose sizes MLIR's verifier could not check."""
    for op in ir.find(unit.module, *_CHECKS):
        _CHECKS[ir.name_of(op)](op)


def check_slice(op: Operation) -> None:
    """Assert that a `memref.subview` that the host runs stays inside its source."""
    [source], *dynamic = ir.segments(op, op.operands)
    keys = "static_offsets", "static_sizes", "static_strides"
    parts = [_sizes(op, key, values) for key, values in zip(keys, dynamic, strict=True)]
    for axis, (first, size, step) in enumerate(zip(*parts, strict=True)):
        extent = _size_of(op, source, axis)
        if all(isinstance(each, int) for each in (first, size, step, extent)):
            continue
        last = _combine(
            op, "addi", [first, _combine(op, "muli", [_combine(op, "addi", [size, -1]), step])]
        )
        is_empty = ir.compare_before(op, "eq", size, 0)
        for end in first, last:
            sides = [is_empty, ir.compare_before(op, "ult", end, extent)]
            _assert(
                op, ir.value_before(op, "arith.ori", sides, "i1"), assertions.slice_message(axis)
            )


def check_operands(op: Operation) -> None:
    """Assert that the operands of a `linalg.generic` that the host runs agree on their sizes."""
    extents: dict[int, Size] = {}
    for operand, map_ in zip(op.operands, ir.get(op, "indexing_maps"), strict=True):
        for axis, loop in enumerate(ir.dimensions_of(map_)):
            if loop is not None:
                size = _size_of(op, operand, axis)
                _assert_equal(
                    op, size, extents.setdefault(loop, size), assertions.OPERANDS_DISAGREE
                )


def _check_allocation(op: Operation) -> None:
    if ir.segments(op, op.operands)[-1]:
        raise ir.refusal(
            op, "its layout takes symbols: state the strides and the offset in its type"
        )


def _check_element(op: Operation) -> None:
    """Assert that an element is in its tensor.

    Inside a parallel op, only a table lookup is checked: a caller's data decides its index, as in
    PyTorch's `table[ids]`, for which the exporter writes no assertion.
    """
    around = op.parent_op()
    while around and not ir.name_of(around).startswith(_PARALLEL):
        around = around.parent_op()
    tensor, *indices = op.operands[ir.name_of(op) == "tensor.insert" :]
    for axis, position in enumerate(map(_folded, indices)):
        if around and not _is_lookup(op, indices[axis], around):
            continue
        size = _size_of(op, tensor, axis)
        if not (isinstance(position, int) and isinstance(size, int) and 0 <= position < size):
            message = f"an index leaves dimension {axis} of its tensor"
            _assert(op, ir.compare_before(op, "ult", position, size), message)


def _is_lookup(op: Operation, position: SSAValue, around: Operation) -> bool:
    """Return whether an index in an op's body follows from the elements of a tensor.

    A read that only a select uses is left out, since a mask may discard it where it is outside.
    """
    name = ir.name_of(around)
    if not (name.startswith("linalg.") or name == "tensor.generate"):
        return False
    if all(ir.name_of(use.operation) == "arith.select" for use in op.results[0].uses):
        return False
    from_data = set[SSAValue](ir.body_of(around).args if name != "tensor.generate" else ())
    for each in ir.body_of(around).walk():
        if ir.name_of(each) == "tensor.extract" or not from_data.isdisjoint(each.operands):
            from_data.update(each.results)
    return position in from_data


def _check_reshape(op: Operation) -> None:
    """Assert after the op that it keeps the number of elements: its sizes come from memory."""
    after, arrays = op.next_op, (op.operands[0], op.results[0])
    if after and all(map(ir.is_memref, arrays)):  # One without a rank has no sizes to compare.
        old, new = (
            _combine(
                after,
                "muli",
                [1, *(_size_of(after, x, n) for n in range(len(ir.shape_of(x.type))))],
            )
            for x in arrays
        )
        _assert_equal(after, old, new, "a reshape cannot change the number of elements")


def _check_cast(op: Operation) -> None:
    for axis, stated in enumerate(ir.shape_of(op.results[0].type)):
        if stated != ir.DYNAMIC:
            message = f"a cast says that dimension {axis} is {stated:,}, but it has another size"
            _assert_equal(op, _size_of(op, op.operands[0], axis), stated, message)


def _check_expansion(op: Operation) -> None:
    sizes = _sizes(op, "static_output_shape", op.operands[1:])
    for axis, group in enumerate(ir.get(op, "reassociation")):
        product = _combine(op, "muli", [sizes[each] for each in group])
        message = f"the sizes that dimension {axis} is expanded into do not multiply to its own"
        _assert_equal(op, _size_of(op, op.operands[0], axis), product, message)
    _check_stated_sizes(op, enumerate(sizes), "its output_shape")


def _check_collapse(op: Operation) -> None:
    """Assert that no gaps lie between the elements of the dimensions that a memref merges."""
    [source] = op.operands
    type_ = source.type
    assert isinstance(type_, builtin.MemRefType)
    is_dynamic = isinstance(type_.layout, builtin.StridedLayoutAttr) and (
        None in type_.layout.get_strides() or ir.DYNAMIC in type_.get_shape()
    )
    if not is_dynamic:
        return
    rank = len(type_.shape)
    base = builtin.MemRefType(type_.element_type, [], memory_space=type_.memory_space)
    metadata = ir.create(
        "memref.extract_strided_metadata", [source], [base, *["index"] * (1 + 2 * rank)]
    )
    ir.insert_before(op, metadata)
    sizes, strides = metadata.results[2 : 2 + rank], metadata.results[2 + rank :]
    for group in ir.get(op, "reassociation"):
        # The stride of a dimension of size 1 says nothing, so `following` passes over it.
        following: Size | None = None
        for axis in reversed([each for each in group if type_.get_shape()[each] != 1]):
            if following is not None:
                excess = _combine(op, "subi", [strides[axis], following])
                gap = _combine(op, "muli", [excess, _combine(op, "subi", [sizes[axis], 1])])
                _assert_equal(
                    op, gap, 0, f"dimension {axis} is merged with one that it does not adjoin"
                )
            following = _combine(op, "muli", [following or strides[axis], sizes[axis]])


def _check_pad(op: Operation) -> None:
    [source], lows, highs = ir.segments(op, op.operands)
    ends = _sizes(op, "static_low", lows), _sizes(op, "static_high", highs)
    for axis, amounts in enumerate(zip(*ends, strict=True)):
        is_stated = ir.shape_of(op.results[0].type)[axis] != ir.DYNAMIC
        if is_stated or not all(isinstance(each, int) and each >= 0 for each in amounts):
            size = _combine(op, "addi", [_size_of(op, source, axis), *amounts])
            _check_stated_sizes(op, [(axis, size)], "the padding")
            if not is_stated:
                message = f"a pad removes more than all of dimension {axis}"
                _assert(op, ir.compare_before(op, "sge", size, 0), message)


def _check_concatenation(op: Operation) -> None:
    joined = ir.get(op, "dim")
    for axis, stated in enumerate(ir.shape_of(op.results[0].type)):
        if axis == joined and stated == ir.DYNAMIC:
            continue
        first, *others = sizes = [_size_of(op, each, axis) for each in op.operands]
        if axis == joined:
            first, others = _combine(op, "addi", sizes), []
        for size in others:
            _assert_equal(
                op, size, first, f"the parts of a concatenation differ in dimension {axis}"
            )
        _check_stated_sizes(op, [(axis, first)], "its parts")


def _check_stated_sizes(op: Operation, sizes: Iterable[tuple[int, Size]], origin: str) -> None:
    """Assert that the static sizes in the result's type are the ones that the operands give."""
    for axis, size in sizes:
        if (stated := ir.shape_of(op.results[0].type)[axis]) != ir.DYNAMIC:
            message = f"dimension {axis} of a {ir.name_of(op)} is {stated:,} by its type"
            _assert_equal(op, size, stated, f"{message}, but has another size by {origin}")


def _check_tensor_collapse(op: Operation) -> None:
    for axis, group in enumerate(ir.get(op, "reassociation")):
        if ir.shape_of(op.results[0].type)[axis] != ir.DYNAMIC:
            product = _combine(op, "muli", [_size_of(op, op.operands[0], each) for each in group])
            _check_stated_sizes(op, [(axis, product)], "its source")


_CHECKS: dict[str, Callable[[Operation], None]] = {
    **dict.fromkeys(["memref.alloc", "memref.alloca", "gpu.alloc"], _check_allocation),
    "tensor.cast": _check_cast,
    "memref.cast": _check_cast,
    "tensor.expand_shape": _check_expansion,
    "memref.expand_shape": _check_expansion,
    "tensor.collapse_shape": _check_tensor_collapse,
    "memref.collapse_shape": _check_collapse,
    "memref.reshape": _check_reshape,
    "tensor.extract": _check_element,
    "tensor.insert": _check_element,
    "tensor.pad": _check_pad,
    "tensor.concat": _check_concatenation,
}


def _sizes(op: Operation, key: str, dynamic: Sequence[SSAValue]) -> list[Size]:
    """Return one of an op's lists of sizes, with a number for each one that is a constant."""
    return ir.mixed(op, key, map(_folded, dynamic))


def _folded(size: SSAValue) -> Size:
    return size if (number := ir.constant_of(size)) is None else int(number)


def _size_of(place: Operation, array: SSAValue, axis: int) -> Size:
    shape = ir.shape_of(array.type)  # It is empty for an array without a rank.
    return (
        shape[axis] if shape and shape[axis] != ir.DYNAMIC else ir.size_before(place, array, axis)
    )


def _combine(place: Operation, name: str, sizes: Sequence[Size]) -> Size:
    """Combine sizes with an op of `arith`. The result is a number if all of them are."""

    def combine(a: Size, b: Size) -> Size:
        if isinstance(a, int) and isinstance(b, int):
            return integers.evaluate(f"arith.{name}", [a, b], 64)
        return ir.arith_before(place, name, a, b)

    return functools.reduce(combine, sizes)


def _assert_equal(place: Operation, a: Size, b: Size, message: str) -> None:
    if a != b:
        _assert(place, ir.compare_before(place, "eq", a, b), message)


def _assert(place: Operation, condition: SSAValue, message: str) -> None:
    attributes = {"msg": builtin.StringAttr(message), assertions.MARK: builtin.UnitAttr()}
    ir.insert_before(place, ir.create("cf.assert", [condition], (), attributes))
