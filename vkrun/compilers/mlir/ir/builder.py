"""Making, inserting and replacing ops. An inserted op takes the source line of its neighbour."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from xdsl.dialects import builtin
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from vkrun.compilers.mlir.ir.ops import body_of, constant_of, name_of, terminator_of
from vkrun.compilers.mlir.ir.parser import CONTEXT, attribute
from vkrun.compilers.mlir.ir.printer import spelled
from vkrun.compilers.mlir.ir.types import DYNAMIC, dtype_of

# In the order of their numbers in `arith.cmpi`.
INTEGER_PREDICATES = "eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"


def create(
    name: str,
    operands: Sequence[SSAValue] = (),
    results: Iterable[str | Attribute] = (),
    attributes: Mapping[str, str | Attribute] | None = None,
    blocks: Sequence[Block] = (),
    location: builtin.LocationAttr | None = None,
) -> Operation:
    """Return a new op with a region for each block. Types and attributes may be MLIR text."""

    def parsed(value: str | Attribute) -> Attribute:
        return attribute(value) if isinstance(value, str) else value

    return CONTEXT.get_op(name).create(
        operands=operands,
        result_types=[parsed(each) for each in results],
        attributes={key: parsed(value) for key, value in (attributes or {}).items()},
        regions=[Region(block) for block in blocks],
        location=location,
    )


def array(element: str, numbers: Iterable[int]) -> Attribute:
    """Return an attribute such as `array<i32: 1, 0>`."""
    listed = ", ".join(map(str, numbers))
    return attribute(f"array<{element}: {listed}>" if listed else f"array<{element}>")


def rounded_float(value: float, element: str) -> Attribute:
    """Return the attribute of the f16 or f32 that is nearest to a number."""
    number = float(np.array(value).astype(dtype_of(element)))
    return builtin.FloatAttr(number, builtin.f16 if element == "f16" else builtin.f32)


def insert_before(place: Any, *ops: Operation) -> None:
    for op in ops:
        op.location = place.location
        place.parent.insert_op_before(op, place)


@contextlib.contextmanager
def collecting_before(place: Operation) -> Iterator[list[Operation]]:
    """Yield a list, which then gets the ops that were inserted in front of `place` meanwhile."""
    earlier, ops = place.prev_op, list[Operation]()
    yield ops
    op = place.prev_op
    while op is not None and op is not earlier:
        ops.insert(0, op)
        op = op.prev_op


def value_before(
    place: Operation,
    name: str,
    operands: Sequence[SSAValue],
    result: str | Attribute,
    attributes: Mapping[str, str | Attribute] | None = None,
) -> SSAValue:
    """Insert a new op in front of `place`, and return its one result."""
    insert_before(place, op := create(name, operands, [result], attributes))
    return op.results[0]


def index_before(place: Operation, number: SSAValue | int) -> SSAValue:
    """Insert a constant index in front of `place`, and return it. A value is returned as it is."""
    if isinstance(number, SSAValue):
        return number
    return value_before(place, "arith.constant", (), "index", {"value": f"{number:d} : index"})


def arith_before(place: Operation, name: str, a: SSAValue | int, b: SSAValue | int) -> SSAValue:
    """Insert an `arith` op on two indices in front of `place`, and return its result."""
    return value_before(place, f"arith.{name}", [index_before(place, x) for x in (a, b)], "index")


def compare_before(place: Operation, predicate: str, *sides: SSAValue | int) -> SSAValue:
    """Insert an `arith.cmpi` in front of `place`, and return its result."""
    attributes = {"predicate": str(INTEGER_PREDICATES.index(predicate))}
    operands = [index_before(place, each) for each in sides]
    return value_before(place, "arith.cmpi", operands, "i1", attributes)


def size_before(place: Operation, array: SSAValue, axis: SSAValue | int) -> SSAValue:
    """Insert a `tensor.dim` or a `memref.dim` in front of `place`, and return its result."""
    name = "tensor.dim" if spelled(array.type).startswith("tensor") else "memref.dim"
    return value_before(place, name, [array, index_before(place, axis)], "index")


def allocate_before(
    place: Operation, element: Attribute, sizes: Sequence[SSAValue | int] = ()
) -> SSAValue:
    """Insert a `memref.alloc` in front of `place`, and return it. A constant size is static."""
    known = [x if isinstance(x, int) else constant_of(x) for x in sizes]
    dynamic = [x for x in sizes if not isinstance(x, int) and constant_of(x) is None]
    type_ = builtin.MemRefType(element, [DYNAMIC if x is None else x for x in known])
    counts = {"operandSegmentSizes": array("i32", [len(dynamic), 0])}
    return value_before(place, "memref.alloc", dynamic, type_, counts)


def detach(op: Any) -> None:
    """Take an op out of its block. xDSL's own method has no type annotations."""
    op.detach()


def replace_with_body(op: Operation, owner: Operation, arguments: Sequence[SSAValue]) -> None:
    """Move the body of `owner` to the place of `op`, whose users get what that body yields."""
    end = terminator_of(owner)
    Rewriter.inline_block(body_of(owner), InsertPoint.before(op), arguments)
    Rewriter.replace_op(op, [], end.operands)
    Rewriter.erase_op(end)


def drop_results(op: Operation, replacements: Mapping[int, SSAValue]) -> None:
    """Rebuild an op without the results at some positions, whose users get the replacements."""
    types = [type_ for n, type_ in enumerate(op.result_types) if n not in replacements]
    new = create(
        name_of(op), op.operands, types, {**op.attributes, **op.properties}, (), op.location
    )
    for region in list(op.regions):
        new.add_region(op.detach_region(region))
    kept = iter(new.results)
    results = [replacements[n] if n in replacements else next(kept) for n in range(len(op.results))]
    Rewriter.replace_op(op, new, results)
