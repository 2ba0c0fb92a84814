"""The function that host.c calls. It finds each argument in the arena, and calls the user's.

The arena starts with a table of 64-bit numbers: the grid, and then for each slot its offset in
bytes and its sizes. The slots are the arguments, and then the places for the results. If a
result has other sizes than its slot, it is not delivered, and its sizes replace those in the table.
The last number is the offset of the state: whether any call has been made, and the mutable globals.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from xdsl.dialects import builtin
from xdsl.ir import Operation

from vkrun.base.integers import round_up
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.host.definitions.functions import spelled
from vkrun.compilers.mlir.ir import memrefs
from vkrun.compilers.mlir.ir.writer import FunctionWriter, Term, listed, shaped

STATE_HEADER = 64  # In bytes. Each global starts at a multiple of it.
_ARENA = "memref<?xi8>"
_DECLARATIONS = """
func.func private @vkrun_launch(() -> (), index, index, index, index, index, index, index)
func.func private @vkrun_id(index) -> index
func.func private @vkrun_barrier_subgroup(index, i64)
func.func private @vkrun_barrier_workgroup(index, i64)
func.func private @vkrun_from_lane(index) -> i64
func.func private @vkrun_from_invocation(index) -> i64
func.func private @vkrun_is_active(index) -> index
func.func private @expm1(f64) -> f64
func.func @vkrun_nothing() { return }
"""


def text(origin: Operation, callee: Operation, takes_grid: bool, state: list[Operation]) -> str:
    f, type_ = FunctionWriter(origin, [_ARENA]), ir.get(callee, "function_type")
    table = _view(f, f.constant(0), f.constant(3), "index")
    grid = [f.load(table, [f.constant(axis)]) for axis in range(3)]
    inputs = type_.inputs.data[3 * takes_grid :]
    count = 3 + sum(1 + len(dimensions_of(each)) for each in (*inputs, *type_.outputs))
    table = _view(f, f.constant(0), f.constant(count + 1), "index")
    numbers = (f.load(table, [f.constant(position)]) for position in itertools.count(3))
    given = grid * takes_grid + [_argument(f, origin, each, numbers) for each in inputs]
    results = [f.fresh(spelled(each)) for each in type_.outputs]
    signature = f"({listed([x.type for x in given])}) -> ({listed([x.type for x in results])})"
    call = f"func.call @{ir.get(callee, 'sym_name')}({listed(given)}) : {signature}"
    kept = _restored(f, f.load(table, [f.constant(count)]), state) if state else []
    f.do(f"{listed(results)} = {call}" if results else call)
    start = 3 + sum(1 + len(dimensions_of(each)) for each in inputs)
    for result, declared in zip(results, type_.outputs, strict=True):
        memory = _memory(f, origin, declared, numbers)
        with f.only_if(_report_sizes(f, result, table, start + 1)):
            _deliver(f, result, memory)
        start += 1 + len(dimensions_of(declared))
    for memory, saved in kept:
        _deliver(f, memory, saved)
    return _DECLARATIONS + f.text("vkrun_entry", [], attributes="")


def state_of(module: Operation) -> list[Operation]:
    """Return the globals that keep their values from one call to the next."""
    found = (op for op in ir.find(module, "memref.global") if not ir.get(op, "constant"))
    return [op for op in found if not memrefs.is_workgroup(ir.get(op, "type"))]


def room_for(variable: Operation) -> int:
    """Return enough bytes for a global. On the CPU, an index or a vector may take double."""
    type_ = ir.get(variable, "type")
    count = math.prod(ir.shape_of(type_) + ir.lanes_of(type_))
    return round_up(2 * count * ir.dtype_of(ir.element_of(type_)).itemsize, STATE_HEADER)


def _restored(f: FunctionWriter, start: Term, state: list[Operation]) -> list[tuple[Term, Term]]:
    """Give each global the value that the last call left, and return it with its saved copy."""
    flag, zero = _view(f, start, f.constant(1), "i8"), f.constant(0)
    pairs, start = [], f.arith("addi", start, STATE_HEADER)
    for variable in state:
        name, type_ = ir.get(variable, "sym_name"), spelled(ir.get(variable, "type"))
        memory = f.let(f"memref.get_global @{name} : {type_}", type_)
        saved = f.let(f"memref.view {f.arguments[0]}[{start}][] : {_ARENA} to {type_}", type_)
        with f.only_if(f.compare("ne", f.load(flag, [zero]), 0)):
            _deliver(f, saved, memory)
        pairs.append((memory, saved))
        start = f.arith("addi", start, room_for(variable))
    f.store(f.constant(1, "i8"), flag, [zero])
    return pairs


def dimensions_of(type_: Any) -> tuple[int, ...]:
    """Return the shape of an array type. A vector or a complex number counts as one element."""
    return ir.shape_of(type_) if isinstance(type_, builtin.MemRefType | builtin.TensorType) else ()


def _view(f: FunctionWriter, offset: Term, count: Term, element: str) -> Term:
    type_ = shaped("memref", ["?"], element)
    return f.let(f"memref.view {f.arguments[0]}[{offset}][{count}] : {_ARENA} to {type_}", type_)


def _memory(f: FunctionWriter, origin: Operation, type_: Any, numbers: Iterator[Term]) -> Term:
    """Return a slot, as the memref that has the shape and the layout of a type."""
    if not isinstance(type_, builtin.MemRefType):
        element = type_.element_type if isinstance(type_, builtin.TensorType) else type_
        type_ = builtin.MemRefType(element, dimensions_of(type_))
    rank, element = len(type_.shape), spelled(type_.element_type)
    start, *sizes = itertools.islice(numbers, 1 + rank)
    fixed, offset = memrefs.layout_of(origin, type_)
    strides, stride = [], f.constant(1)
    for axis in reversed(range(rank)):
        if ir.shape_of(type_)[axis] != ir.DYNAMIC:
            sizes[axis] = f.constant(ir.shape_of(type_)[axis])
        strides.append(stride if fixed[axis] is None else f.constant(fixed[axis]))
        stride = f.arith("muli", strides[-1], sizes[axis])
    flat, unknown = _view(f, start, stride, element), ["?"] * rank
    loose = shaped("memref", unknown, f"{element}, strided<[{listed(unknown)}], offset: ?>")
    memory = f.let(
        f"memref.reinterpret_cast {flat} to offset: [{f.constant(offset)}], "
        f"sizes: [{listed(sizes)}], strides: [{listed(strides[::-1])}] : {flat.type} to {loose}",
        loose,
    )
    return f.let(f"memref.cast {memory} : {loose} to {spelled(type_)}", spelled(type_))


def _argument(f: FunctionWriter, origin: Operation, type_: Any, numbers: Iterator[Term]) -> Term:
    memory = _memory(f, origin, type_, numbers)
    if isinstance(type_, builtin.TensorType):
        return f.let(
            f"bufferization.to_tensor {memory} restrict : {memory.type} to {type_}", str(type_)
        )
    return memory if isinstance(type_, builtin.MemRefType) else f.load(memory)


def _report_sizes(f: FunctionWriter, result: Term, table: Term, start: int) -> Term | None:
    """Store a result's dynamic sizes in the table, and return whether those were there already."""
    fits = None
    for axis, size in enumerate(result.shape):
        if size == ir.DYNAMIC:
            found, place = f.size(result, axis), [f.constant(start + axis)]
            equal = f.compare("eq", found, f.load(table, place))
            fits = f.arith("andi", fits, equal) if fits else equal
            f.store(found, table, place)
    return fits


def _deliver(f: FunctionWriter, result: Term, memory: Term) -> None:
    kind = result.type.partition("<")[0]
    if kind == "tensor":
        op = f"bufferization.materialize_in_destination {result} in writable {memory}"
        f.do(f"{op} : ({result.type}, {memory.type}) -> ()")
    elif kind == "memref":
        f.do(f"memref.copy {result}, {memory} : {result.type} to {memory.type}")
    else:
        f.store(result, memory)
