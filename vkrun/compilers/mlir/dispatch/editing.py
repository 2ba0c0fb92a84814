"""Making views of memrefs and changing the operands of linalg ops, after bufferisation."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from xdsl.dialects import builtin
from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.ir.affine import AffineDimExpr, AffineExpr, AffineMap
from xdsl.rewriter import Rewriter

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch.linalg import nests
from vkrun.compilers.mlir.dispatch.linalg.nests import PAD, PANELS, NestAccess
from vkrun.compilers.mlir.ir import memrefs

Number = SSAValue | int
Operand = tuple[SSAValue, Sequence[AffineExpr]]  # A memref, and the index of each of its axes.
# It takes the op in front of which it inserts its own, and the elements. It gives the results.
Body = Callable[[Operation, Sequence[SSAValue]], Sequence[SSAValue]]
NO_ACCESS = "memref.dealloc", "memref.dim"


def set_operands(
    op: Operation, inputs: Sequence[NestAccess], outputs: Sequence[NestAccess]
) -> None:
    """Give a `linalg.generic` other operands, with their indexing maps."""
    op.operands = [access.value for access in (*inputs, *outputs)]
    maps = (builtin.AffineMapAttr(access.map) for access in (*inputs, *outputs))
    op.properties["indexing_maps"] = builtin.ArrayAttr(maps)
    op.properties["operandSegmentSizes"] = ir.array("i32", [len(inputs), len(outputs)])


def set_reductions(op: Operation, are_reduced: Sequence[bool]) -> None:
    """Say of each loop of a `linalg.generic` whether it is a reduction, or else parallel."""
    kinds = (f"#linalg.iterator_type<{'reduction' if x else 'parallel'}>" for x in are_reduced)
    op.properties["iterator_types"] = ir.attribute(f"[{', '.join(kinds)}]")


def generic_before(
    place: Operation, inputs: Sequence[Operand], outputs: Sequence[Operand], body: Body
) -> None:
    """Insert a `linalg.generic`, which reduces the loops that its first output lacks."""
    operands = *inputs, *outputs
    block = Block(arg_types=[ir.attribute(ir.element_of(x.type)) for x, _ in operands])
    block.add_op(end := ir.create("linalg.yield", location=place.location))
    end.operands = body(end, block.args)
    ir.insert_before(place, op := ir.create("linalg.generic", blocks=[block]))
    loops = {x for _, indices in operands for index in indices for x in index.used_dims()}
    set_reductions(op, [AffineDimExpr(x) not in outputs[0][1] for x in sorted(loops)])
    accesses = [
        NestAccess(x, AffineMap(len(loops), 0, (*indices,)), True) for x, indices in operands
    ]
    set_operands(op, accesses[: len(inputs)], accesses[len(inputs) :])


def copy_before(place: Operation, op: Operation, values: dict[SSAValue, SSAValue]) -> Operation:
    """Insert a copy of an op, with its source lines. `values` maps old values to new ones."""
    ir.insert_before(place, copy := op.clone(values))
    for new, old in zip(copy.walk(), op.walk(), strict=True):
        new.location = old.location
    return copy


def offset_index(position: Operation, offset: Number) -> None:
    """Make a `linalg.index` count from an offset, in an op that sees slices of its operands."""
    own = copy_before(position, position, {}).results[0]
    Rewriter.replace_op(position, [], [ir.arith_before(position, "addi", own, offset)])


def users_of(memref: SSAValue) -> Iterator[Operation]:
    """Yield the ops that may read or write a memref, through any of its views too."""
    for op in dict.fromkeys(use.operation for use in memref.uses):
        if is_view(op):
            yield from users_of(op.results[0])
        elif ir.name_of(op) not in NO_ACCESS:
            yield op


def reshaped(memref: SSAValue) -> SSAValue:
    """Return the memref of which this one is a reshape, or else itself."""
    while isinstance(memref, OpResult) and ir.name_of(memref.op) in nests.RESHAPES:
        memref = memref.op.operands[0]
    return memref


def is_view(op: Operation) -> bool:
    """Return whether an op only shows its first operand in another way."""
    name = ir.name_of(op)
    is_own = name in (PAD, PANELS) or (name.startswith("memref.") and name != "memref.realloc")
    return is_own and all(each and ir.is_memref(each[0]) for each in (op.operands, op.results))


def may_write(op: Operation, root: SSAValue) -> bool:
    """Return whether one of the users of a buffer may change it."""
    if ir.name_of(op) not in nests.NAMES:
        return ir.name_of(op) not in ("memref.load", "func.return")
    return any(own is root and writes for own, _, writes in nests.nest_of(op).touched)


def erase_if_unused(memref: SSAValue) -> None:
    """Erase a temporary or a view that no op reads or writes, unless one asks for its sizes."""
    for op in [use.operation for use in memref.uses]:
        if is_view(op):
            erase_if_unused(op.results[0])
        elif ir.name_of(op) == "memref.dealloc":
            Rewriter.erase_op(op)
    if not memref.first_use and isinstance(memref, OpResult) and memref.op.parent:
        Rewriter.erase_op(memref.op)


def size_before(place: Operation, memref: SSAValue, axis: int) -> Number:
    """Return a memref's size along an axis, as a plain number if it is static."""
    size = ir.shape_of(memref.type)[axis]
    return ir.size_before(place, memref, axis) if size == ir.DYNAMIC else size


def slice_before(
    place: Operation, memref: SSAValue, axis: int, start: Number, length: Number
) -> SSAValue:
    """Return a view of some steps along one axis, which must have no border."""
    if padding := _padding_of(memref):
        source = slice_before(place, padding.operands[0], axis, start, length)
        return _padded_like(place, padding, source, axis)
    rank = len(ir.shape_of(memref.type))
    offsets = [start if n == axis else 0 for n in range(rank)]
    sizes = [length if n == axis else size_before(place, memref, n) for n in range(rank)]
    attributes = {
        "static_offsets": _static(offsets),
        "static_sizes": _static(sizes),
        "static_strides": _static([1] * rank),
        "operandSegmentSizes": ir.array(
            "i32", [1, len(_dynamic(offsets)), len(_dynamic(sizes)), 0]
        ),
    }
    type_ = _view_type(memref, sizes, _strides_of(memref))
    operands = [memref, *_dynamic(offsets), *_dynamic(sizes)]
    return ir.value_before(place, "memref.subview", operands, type_, attributes)


def split_before(
    place: Operation, memref: SSAValue, axis: int, parts: int, length: Number
) -> SSAValue:
    """Return a view in which one axis, which must have no border, is two: parts, of a length."""
    if padding := _padding_of(memref):
        source = split_before(place, padding.operands[0], axis, parts, length)
        return _padded_like(place, padding, source, axis)
    strides, rank = _strides_of(memref), len(ir.shape_of(memref.type))
    sizes = [size_before(place, memref, n) for n in range(rank) if n != axis]
    sizes[axis:axis] = parts, length
    stride = strides[axis]
    strides.insert(axis, stride * length if stride and isinstance(length, int) else None)
    groups = [[n, n + 1] if n == axis else [n + (n > axis)] for n in range(rank)]
    attributes = {"reassociation": str(groups), "static_output_shape": _static(sizes)}
    type_, operands = _view_type(memref, sizes, strides), [memref, *_dynamic(sizes)]
    return ir.value_before(place, "memref.expand_shape", operands, type_, attributes)


def strided_before(
    place: Operation, root: SSAValue, offset: int, sizes: Sequence[int], strides: Sequence[int]
) -> SSAValue:
    """Return a view of a whole buffer, with any static layout."""
    attributes = {
        "static_offsets": _static([offset]),
        "static_sizes": _static(sizes),
        "static_strides": _static(strides),
        "operandSegmentSizes": ir.array("i32", [1, 0, 0, 0]),
    }
    type_ = _view_type(root, sizes, strides)
    return ir.value_before(place, "memref.reinterpret_cast", [root], type_, attributes)


def pad_before(
    place: Operation, source: SSAValue, filler: SSAValue, lows: Sequence[int], shape: Sequence[int]
) -> SSAValue:
    """Return a view of a memref with a border, which only linalg ops can read."""
    type_: Any = source.type
    padded = builtin.MemRefType(type_.element_type, shape)
    return ir.value_before(place, PAD, [source, filler], padded, {"lows": ir.array("i64", lows)})


def panels_before(
    place: Operation,
    source: SSAValue,
    shape: Sequence[int],
    strides: Sequence[int],
    axis: int,
    step: int,
) -> SSAValue:
    """Return a view whose strides hold inside each panel along an axis. Panels are `step` apart."""
    attributes = {"axis": f"{axis} : i64", "step": f"{step} : i64"}
    return ir.value_before(place, PANELS, [source], _view_type(source, shape, strides), attributes)


def has_border(memref: SSAValue, axis: int) -> bool:
    """Return whether a memref is padded along an axis."""
    padding, size = _padding_of(memref), ir.shape_of(memref.type)[axis]
    return padding is not None and ir.shape_of(padding.operands[0].type)[axis] != size


def _padding_of(memref: SSAValue) -> Operation | None:
    return memref.op if isinstance(memref, OpResult) and ir.name_of(memref.op) == PAD else None


def _padded_like(place: Operation, padding: Operation, source: SSAValue, axis: int) -> SSAValue:
    """Return the same border around a view of its source, which differs only at one axis."""
    lows, shape = ir.get(padding, "lows"), [*ir.shape_of(padding.results[0].type)]
    own = ir.shape_of(source.type)[axis : axis + 1 + len(ir.shape_of(source.type)) - len(shape)]
    lows[axis : axis + 1], shape[axis : axis + 1] = [0] * len(own), own
    return pad_before(place, source, padding.operands[1], lows, shape)


def _strides_of(memref: SSAValue) -> list[int | None]:
    """Return the strides that a memref's type states or implies. Only schedules read them."""
    strides: list[int | None] = []
    inner: int | None = 1
    pairs = zip(ir.shape_of(memref.type), memrefs.stated_strides(memref.type), strict=True)
    for size, stated in reversed([*pairs]):
        strides.insert(0, stated or inner)
        inner = strides[0] * size if strides[0] and size != ir.DYNAMIC else None
    return strides


def _view_type(memref: SSAValue, sizes: Sequence[Number], strides: Sequence[int | None]) -> Any:
    type_: Any = memref.type
    shape = [x if isinstance(x, int) else ir.DYNAMIC for x in sizes]
    return builtin.MemRefType(type_.element_type, shape, builtin.StridedLayoutAttr(strides, None))


def _static(numbers: Sequence[Number]) -> Any:
    return ir.array("i64", [x if isinstance(x, int) else ir.DYNAMIC for x in numbers])


def _dynamic(numbers: Sequence[Number]) -> list[SSAValue]:
    return [x for x in numbers if not isinstance(x, int)]
