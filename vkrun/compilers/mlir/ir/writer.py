"""Writing small MLIR functions as text."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from xdsl.ir import Operation

from vkrun.compilers.mlir import ir

GENERATED = "vkrun.generated"  # An attribute of the loops that vkrun has written itself.
PARALLEL = "vkrun.parallel"  # In its place, on a loop whose steps may run in any order.
_INTERNAL = "llvm.linkage = #llvm.linkage<internal>"


def shaped(kind: str, shape: Sequence[object], element: str) -> str:
    return f"{kind}<{'x'.join([*map(str, shape), element])}>"


class Term(NamedTuple):
    """A value in a function that is being written."""

    name: str
    type: str
    value: int | None = None  # That of a constant index.

    def __str__(self) -> str:
        return self.name

    @property
    def shape(self) -> tuple[int, ...]:
        return ir.shape_of(ir.attribute(self.type))

    @property
    def element(self) -> str:
        return ir.element_of(ir.attribute(self.type))

    @property
    def item(self) -> str:
        """What a tensor or a memref holds, which may be a vector or a complex number."""
        return str(ir.attribute(self.type).element_type)  # type: ignore[attr-defined]

    def like(self, element: str) -> str:
        """Return the type of the same shape with another element."""
        return shaped("vector", self.shape, element) if "<" in self.type else element


def listed(items: Sequence[object]) -> str:
    return ", ".join(map(str, items))


class FunctionWriter:
    """The body of one function. Its ops carry the place of the user's op that it stands for."""

    def __init__(self, origin: Operation, types: Sequence[str]) -> None:
        self.arguments = [Term(f"%a{n}", type_) for n, type_ in enumerate(types)]
        self.lines: list[str] = []
        self._variables: list[str] = []
        self._place = str(origin.location)
        self._count = 0

    def text(self, name: str, results: Sequence[Term], attributes: str = _INTERNAL) -> str:
        arguments = listed([f"{each}: {each.type}" for each in self.arguments])
        types = listed([each.type for each in results])
        head = f"func.func @{name}({arguments}) -> ({types}) attributes {{{attributes}}} {{"
        last = f"return {listed(results)} : {types}" if results else "return"
        return "\n".join([head, *self._variables, *self.lines, last, "}"])

    def fresh(self, type_: str) -> Term:
        self._count += 1
        return Term(f"%v{self._count}", type_)

    def do(self, op: str) -> None:
        self.lines.append(f"{op} {self._place}")

    def let(self, op: str, type_: str) -> Term:
        """Write an op, given as its whole text, and return its one result, which has this type."""
        result = self.fresh(type_)
        self.do(f"{result} = {op}")
        return result

    def constant(self, value: object, type_: str = "index") -> Term:
        term = self.let(f"arith.constant {value} : {type_}", type_)
        return term._replace(value=value) if isinstance(value, int) and type_ == "index" else term

    def terms(self, *operands: Term | int) -> list[Term]:
        """Return the operands, with a constant of the others' type for each number."""
        type_ = next((x.type for x in operands if isinstance(x, Term)), "index")
        return [x if isinstance(x, Term) else self.constant(x, type_) for x in operands]

    def arith(self, name: str, a: Term | int, b: Term | int) -> Term:
        a, b = self.terms(a, b)
        return self.let(f"arith.{name} {a}, {b} : {a.type}", a.type)

    def compare(self, predicate: str, a: Term | int, b: Term | int) -> Term:
        a, b = self.terms(a, b)
        return self.let(f"arith.cmpi {predicate}, {a}, {b} : {a.type}", "i1")

    def select(self, condition: Term, a: Term, b: Term) -> Term:
        return self.let(f"arith.select {condition}, {a}, {b} : {a.type}", a.type)

    def cast(self, name: str, value: Term, element: str) -> Term:
        to = value.like(element)
        return (
            value
            if to == value.type
            else self.let(f"arith.{name} {value} : {value.type} to {to}", to)
        )

    def call(self, name: str, operands: Sequence[Term], result: str = "") -> Term:
        op = f"func.call @{name}({listed(operands)}) : ({listed([x.type for x in operands])})"
        if result:
            return self.let(f"{op} -> {result}", result)
        self.do(f"{op} -> ()")
        return Term("", "")

    def require(self, condition: Term, message: str) -> None:
        self.do(f'cf.assert {condition}, "{message}"')

    def size(self, array: Term, axis: int) -> Term:
        if array.shape[axis] != ir.DYNAMIC:
            return self.constant(array.shape[axis])
        dialect, number = array.type.partition("<")[0], self.constant(axis)
        return self.let(f"{dialect}.dim {array}, {number} : {array.type}", "index")

    def sizes(self, array: Term) -> list[Term]:
        return [self.size(array, axis) for axis in range(len(array.shape))]

    def product(self, sizes: Sequence[Term]) -> Term:
        """Return the product of some sizes, which is a constant if they all are."""
        known = self.constant(math.prod(x.value for x in sizes if x.value is not None))
        others = (x for x in sizes if x.value is None)
        return functools.reduce(functools.partial(self.arith, "muli"), others, known)

    def empty(self, sizes: Sequence[Term], item: str) -> Term:
        """Return a new tensor, whose type has the sizes that are constants."""
        type_ = shaped("tensor", ["?" if x.value is None else x.value for x in sizes], item)
        dynamic = [x for x in sizes if x.value is None]
        return self.let(f"tensor.empty({listed(dynamic)}) : {type_}", type_)

    def empty_like(self, tensor: Term) -> Term:
        return self.empty(self.sizes(tensor), tensor.item)

    def insert(self, value: Term, tensor: Term, at: Sequence[Term]) -> Term:
        op = f"tensor.insert {value} into {tensor}[{listed(at)}] : {tensor.type}"
        return self.let(op, tensor.type)

    def load(self, array: Term, at: Sequence[Term] = ()) -> Term:
        name = "tensor.extract" if array.type.startswith("tensor") else "memref.load"
        return self.let(f"{name} {array}[{listed(at)}] : {array.type}", array.item)

    def store(self, value: Term, memref: Term, at: Sequence[Term] = ()) -> None:
        self.do(f"memref.store {value}, {memref}[{listed(at)}] : {memref.type}")

    def variable(self, element: str, shape: Sequence[int] = ()) -> Term:
        result = self.fresh(shaped("memref", shape, element))
        self._variables.append(f"{result} = memref.alloca() : {result.type}")
        return result

    @contextlib.contextmanager
    def loops(self, shape: Sequence[Term | int]) -> Iterator[list[Term]]:
        """Write what follows for each point of a shape, in row-major order."""
        zero, one, point = self.constant(0), self.constant(1), []
        for size in self.terms(*shape):
            point.append(self.fresh("index"))
            self.lines.append(f"scf.for {point[-1]} = {zero} to {size} step {one} {{")
        yield point
        self.lines += "}" * len(point)

    def generate(self, into: Term, element: Callable[[list[Term]], Term]) -> Term:
        """Write a `linalg.generic` that fills a tensor, given the element at each point."""
        result, loops = self.fresh(into.type), [f"d{axis}" for axis in range(len(into.shape))]
        kinds = listed(['"parallel"'] * len(loops))
        self.lines += (
            f"{result} = linalg.generic {{iterator_types = [{kinds}], indexing_maps = "
            f"[affine_map<({listed(loops)}) -> ({listed(loops)})>]}} outs({into} : {into.type}) {{",
            f"^bb0({self.fresh(into.item)}: {into.item}):",
        )
        value = element(
            [self.let(f"linalg.index {axis} : index", "index") for axis in range(len(loops))]
        )
        self.lines += f"linalg.yield {value} : {value.type}", f"}} -> {into.type}"
        return result

    def fold(
        self,
        end: Term,
        step: int,
        initial: Sequence[Term],
        body: Callable[[Term, list[Term]], Sequence[Term]],
        mark: str = GENERATED,
    ) -> list[Term]:
        """Write a loop from 0, which has `mark` as an attribute.

        Its body takes the counter and the carried values, and gives the next.
        """
        carried, results = ([self.fresh(x.type) for x in initial] for _ in range(2))
        counter, types = self.fresh("index"), listed([each.type for each in initial])
        pairs = listed([f"{new} = {old}" for new, old in zip(carried, initial, strict=True)])
        bounds = f"{counter} = {self.constant(0)} to {end} step {self.constant(step)}"
        self.lines.append(
            f"{listed(results)} = scf.for {bounds} iter_args({pairs}) -> ({types}) {{"
        )
        self.do(f"scf.yield {listed(body(counter, carried))} : {types}")
        self.lines.append(f"}} {{{mark}}}")
        return results

    @contextlib.contextmanager
    def only_if(self, condition: Term | None) -> Iterator[None]:
        self.lines += [f"scf.if {condition} {{"] * bool(condition)
        yield
        self.lines += "}" * bool(condition)

    def branch(self, condition: Term, if_true: Callable[[], Term], otherwise: Term) -> Term:
        """Write a `select` that runs the code of `if_true` only if the condition holds."""
        result = self.fresh(otherwise.type)
        self.lines.append(f"{result} = scf.if {condition} -> ({result.type}) {{")
        self.do(f"scf.yield {if_true()} : {result.type}")
        self.lines += "} else {", f"scf.yield {otherwise} : {result.type}", "}"
        return result

    def spill(self, value: Term) -> Term:
        """Return a new memref with the elements of a vector, or one of rank 0 with a scalar."""
        memory = self.variable(value.element, value.shape)
        if value.type == value.element:
            self.store(value, memory)
            return memory
        # LLVM packs a vector of booleans into bits, where a memref has a byte for each.
        wide = self.cast("extui", value, "i8") if value.element == "i1" else value
        flat = self._flat(wide)
        row = self.let(f"vector.shape_cast {wide} : {wide.type} to {flat}", flat)
        buffer = self.variable(wide.element, row.shape)
        self.do(f"vector.store {row}, {buffer}[{self.constant(0)}] : {buffer.type}, {flat}")
        with self.loops(value.shape) as at:
            lane = self.load(buffer, [self.flat_index(at, value.shape)])
            self.store(self.cast("trunci", lane, value.element), memory, at)
        return memory

    def unspill(self, memory: Term, type_: str) -> Term:
        """Load the value that `spill` has stored."""
        if type_ == memory.element:
            return self.load(memory)
        element = "i8" if memory.element == "i1" else memory.element
        wide = Term("", shaped("vector", memory.shape, element))
        buffer, flat = self.variable(element, [math.prod(wide.shape)]), self._flat(wide)
        with self.loops(memory.shape) as at:
            lane = self.cast("extui", self.load(memory, at), element)
            self.store(lane, buffer, [self.flat_index(at, memory.shape)])
        row = self.let(f"vector.load {buffer}[{self.constant(0)}] : {buffer.type}, {flat}", flat)
        whole = self.let(f"vector.shape_cast {row} : {flat} to {wide.type}", wide.type)
        return self.cast("trunci", whole, memory.element)

    def lanewise(self, operands: Sequence[Term], type_: str, each: Callable[..., Term]) -> Term:
        """Apply a function of scalars to each lane of some vectors, or to scalars themselves."""
        like = Term("", type_)
        if type_ == like.element:
            return each(*operands)
        inputs, result = [*map(self.spill, operands)], self.variable(like.element, like.shape)
        with self.loops(like.shape) as at:
            self.store(each(*(self.load(x, at) for x in inputs)), result, at)
        return self.unspill(result, type_)

    def flat_index(self, at: Sequence[Term], shape: Sequence[Term | int]) -> Term:
        total = self.constant(0)
        for position, size in zip(at, shape, strict=True):
            total = self.arith("addi", self.arith("muli", total, size), position)
        return total

    def point_of(self, number: Term, sizes: Sequence[Term]) -> list[Term]:
        """Return the point that has this number, in row-major order."""
        point = []
        for size in sizes[:0:-1]:
            point.append(self.arith("remui", number, size))
            number = self.arith("divui", number, size)
        return [number, *point[::-1]][: len(sizes)]

    @staticmethod
    def _flat(vector: Term) -> str:
        return shaped("vector", [math.prod(vector.shape)], vector.element)
