"""The walk over the user's ops, and the structured control flow that patterns build with."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from xdsl.dialects import builtin
from xdsl.ir import Block, Operation, SSAValue

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.core import marks
from vkrun.compilers.mlir.codegen.core.builder import Builder, Part, parts_of, type_of
from vkrun.compilers.mlir.codegen.core.interface import Interface, KernelBuffer
from vkrun.compilers.mlir.codegen.core.spec import BufferUses, KernelSpec, SubgroupPlan
from vkrun.compilers.mlir.codegen.core.vector import Vector, compute
from vkrun.compilers.mlir.codegen.indices import pairs
from vkrun.compilers.mlir.codegen.indices.carried import CarriedValues
from vkrun.compilers.mlir.codegen.indices.lowering import Indices
from vkrun.compilers.mlir.target import CompileTarget
from vkrun.compilers.options import Options
from vkrun.executable.sizes import Size
from vkrun.spirv.messages import FAIL

MOST_LANES = 65_536
COLLECTIVES = {
    *("gpu.shuffle", "gpu.rotate", "gpu.subgroup_broadcast", "gpu.subgroup_reduce"),
    *("gpu.subgroup_mma_compute", "gpu.subgroup_mma_store_matrix", "gpu.warp_execute_on_lane_0"),
}

# A pattern takes the converter, the op and its lowered operands, and gives the lowered results.
Pattern = TypeVar("Pattern", bound=Callable[..., object])
_PATTERNS: dict[str, Callable[..., Any]] = {}


def pattern(*names: str) -> Callable[[Pattern], Pattern]:
    def register(function: Pattern) -> Pattern:
        _PATTERNS.update(dict.fromkeys(names, function))
        return function

    return register


@dataclass(frozen=True)
class Matrix:
    """A cooperative matrix, which is opaque and so never unrolled."""

    value: SSAValue


class Guard(NamedTuple):
    """A condition without which a memref must not be accessed, and the failure to report then."""

    condition: Vector
    op: Operation
    message: str


def guards_among(values: Iterable[Any]) -> list[Guard]:
    """Return the guards of those values that are memrefs."""
    return [*dict.fromkeys(x for value in values for x in getattr(value, "guards", ()))]


def check_lanes(op: Operation, shape: Sequence[int]) -> None:
    if math.prod(shape) > MOST_LANES:
        lanes = f"{math.prod(shape):,} elements"
        raise ir.refusal(op, f"it unrolls to {lanes}, and the limit is {MOST_LANES:,}: use a loop")


def check_vectors(root: Operation) -> None:
    """Refuse a vector that cannot be unrolled, before any work is done."""
    for op in root.walk():
        for value in (*op.results, *op.operands):
            if isinstance(value.type, builtin.VectorType):
                check_lanes(op, value.type.get_shape())
                if value.type.get_num_scalable_dims():
                    raise ir.refusal(op, "Vulkan has no scalable vectors")


def has_subgroup_collectives(op: Operation) -> bool:
    """Return whether the op, or anything that it runs, has a subgroup collective."""
    return not COLLECTIVES.isdisjoint(map(ir.name_of, ir.reached(op)))


def _may_touch_memory(op: Operation) -> bool:
    if op.regions or ir.name_of(op) == "func.call":
        return True
    is_about_a_view = ir.name_of(op) == "memref.dim" or any(map(ir.is_memref, op.results))
    return any(map(ir.is_memref, op.operands)) and not is_about_a_view


class Converter(Builder):
    """Lowers one kernel."""

    def __init__(
        self,
        spec: KernelSpec,
        target: CompileTarget,
        options: Options,
        uses: BufferUses,
        subgroups: SubgroupPlan,
    ) -> None:
        lanes = subgroups.required_size or target.subgroup_size
        super().__init__(target._replace(subgroup_size=lanes), options, spec.ops[0])
        self.spec, self.subgroups, self.interface = spec, subgroups, Interface(spec, uses)
        self.lanes = subgroups.emulated_size or lanes  # In a subgroup, as the source sees it.
        self.notes: list[str] = []  # What `-v` tells the user of how the kernel was lowered.
        self.values: dict[SSAValue, Any] = {}
        self.globals: dict[object, Any] = {}
        self.active: Vector | None = None  # In lockstep, whether this invocation should be here.
        self.mask: Vector | None = None  # The mask of the `vector.mask` around the current op.
        self.loop_indices: Sequence[Vector] = ()  # The indices of the linalg op around it.
        self.loop_extents: Sequence[Vector] = ()
        # By op and loop, where this launch starts and ends, if it runs only a part of that loop.
        self.loop_windows: dict[tuple[Operation, int], tuple[Vector, Vector]] = {}
        self.indices = Indices(self, self.interface, spec, self.lanes, self.values)
        self.updated: set[KernelBuffer] = set()  # The buffers that a group of nests writes.
        # If regions on several lines share the kernel, how far the one that runs is from this one.
        self.line_shift: Vector | None = None
        self.callers: list[Operation] = []

    def convert(self, op: Operation) -> None:
        outer, self.op = (self.op, self.is_fast), op
        self.is_fast = self.options.fast_math or ir.get(op, "fastmath") == "fast"
        lower = _PATTERNS.get(ir.name_of(op))
        if lower is None:
            raise self.refusal("it has no lowering inside a Vulkan kernel")
        if any(isinstance(value.type, builtin.TensorType) for value in op.results):
            raise self.refusal("a kernel cannot hold a tensor")
        operands = [self.values[operand] for operand in op.operands]

        def emit() -> list[Any]:
            results = self.indices.lower(op, operands, functools.partial(lower, self, op))
            return (results if isinstance(results, list) else [results])[: len(op.results)]

        guards = guards_among(operands) if ir.name_of(op) != "func.call" else []
        if guards and _may_touch_memory(op):
            self._bind(op.results, self.guarded(guards, emit))
        elif self.active and _may_touch_memory(op) and not self.needs_lockstep(op):
            carried = self.carried(op)
            self._bind(op.results, carried.receive(self.where(None, lambda: carried.send(emit()))))
        else:
            self._bind(op.results, emit())
        self.op, self.is_fast = outer

    def guarded(
        self, guards: Sequence[Guard], emit: Callable[[], Sequence[Any] | None]
    ) -> Sequence[Any]:
        """Emit the current op so that it fails, and touches no memory, if a guard does not hold."""
        op, active = self.op, self.active
        for guard in guards:
            self.op = guard.op
            self.check(guard.condition, guard.message)
        self.op = op
        if not guards or ir.name_of(op) == "gpu.subgroup_mma_load_matrix":
            return emit() or ()  # No zeros can stand in for a matrix, and a load harms nothing.
        holds = functools.reduce(operator.and_, (each.condition for each in guards))
        if not self.needs_lockstep(op):
            return self.where(holds, emit)
        self.active = holds & active if active else holds
        results = emit() or ()
        self.active = active
        return results

    def check(self, condition: Vector, message: str) -> None:
        lanes = condition.reshape([-1])
        holds = functools.reduce(operator.and_, (lanes[n] for n in range(lanes.shape[0])))
        shift = [self.line_shift] if self.line_shift else []
        self.where(holds ^ 1, lambda: self.say(FAIL, message, shift))

    def say(self, instruction: int, text: str, values: Sequence[Vector] = ()) -> None:
        """Emit one of the instructions of `spirv.messages`."""
        arguments = [self.scalar(value.lane, value.register_type) for value in values]
        self.mark(marks.Message(instruction, text.partition("\0")[0]), arguments)

    def carried(self, op: Operation, arguments: Sequence[SSAValue] = ()) -> CarriedValues:
        return CarriedValues(self.indices.facts, self.values, op, arguments)

    def in_pairs(self, name: str, operands: Sequence[Vector], element: str) -> Vector:
        return pairs.apply(name, operands, element, self.repeat)

    def needs_lockstep(self, op: Operation) -> bool:
        """Return whether the op has a collective of an emulated subgroup, and so needs barriers."""
        return bool(self.subgroups.emulated_size) and has_subgroup_collectives(op)

    def where(
        self, condition: Vector | None, emit: Callable[[], Sequence[Any] | None]
    ) -> list[Any]:
        """Emit code for the active invocations in which a condition holds. Others get zeros."""
        active, self.active, results = self.active, None, list[Any]()

        def inside() -> list[Any]:
            results.extend(emit() or ())
            return results

        on = functools.reduce(
            operator.and_, filter(None, (condition, active)), Vector.of(self, 1, "i1")
        )
        found = self.branch(on, inside, lambda: [x.constant(0).broadcast(x.shape) for x in results])
        self.active = active
        return found

    def run(self, block: Block, arguments: Sequence[Any] = ()) -> list[Any]:
        """Lower a block in place, and give the operands of its terminator."""
        self._bind(block.args, arguments)
        *ops, terminator = block.ops
        for op in ops:
            self.convert(op)
        return [self.values[operand] for operand in terminator.operands]

    def _bind(self, names: Sequence[SSAValue], values: Sequence[Any]) -> None:
        self.values.update(zip(names, values, strict=True))

    def branch(
        self,
        condition: Vector,
        if_true: Callable[[], Sequence[Any] | None],
        if_false: Callable[[], Sequence[Any] | None] = lambda: None,
    ) -> list[Any]:
        if isinstance(condition.lane, int):
            return list((if_true() if condition.lane else if_false()) or ())
        test, blocks = self.scalar(condition.lane, "i1"), []
        for arm in (if_true, if_false):
            with self.nested() as block:
                results = arm() or ()
                yielded = self._flatten(results)
                self.emit("scf.yield", yielded)
            blocks.append(block)
        return self._rebuild(results, self.emit("scf.if", [test], _types(yielded), blocks))

    def repeat(
        self,
        initial: Sequence[Any],
        test: Callable[[list[Any]], Vector],
        body: Callable[[list[Any]], Sequence[Any]],
    ) -> list[Any]:
        """Emit an `scf.while` whose results are just the values that it carries.

        On SwiftShader, any other value is lost in an invocation that leaves before its neighbours.
        """
        operands = self._flatten(initial)
        types = _types(operands)
        with self.nested(types) as head:
            condition = test(self._rebuild(initial, head.args))
            self.emit("scf.condition", [self.scalar(condition.lane, "i1"), *head.args])
        with self.nested(types) as block:
            self.emit("scf.yield", self._flatten(body(self._rebuild(initial, block.args))))
        return self._rebuild(initial, self.emit("scf.while", operands, types, [head, block]))

    def count(
        self,
        bounds: Sequence[Vector],
        initial: Sequence[Any],
        body: Callable[[Vector, list[Any]], Sequence[Any]],
        comparison: str = "cmpi.slt",
        repeat: Callable[..., list[Any]] | None = None,
    ) -> list[Any]:
        """Emit a counted loop as an `scf.while`.

        MLIR's `scf.for` loses its results on zero trips.
        """
        lower, upper, step = bounds

        def iterate(values: list[Any]) -> list[Any]:
            counter, *carried = values
            own, *others = (_low_word(each).lane for each in (counter, lower, step))
            assert isinstance(own, Part)
            self.alignments[own.value] = min(map(self.alignment, others))
            results = body(counter, carried)
            return [counter + step, *results]

        loop = repeat or self.repeat
        return loop([lower, *initial], lambda x: compute(comparison, x[0], upper), iterate)[1:]

    def _flatten(self, values: Sequence[Any]) -> list[SSAValue]:
        flat = []
        for value in values:
            if isinstance(value, Vector) and value.is_paired:
                flat += self._flatten(pairs.split(value))
            elif isinstance(value, Vector):
                flat += [self.pack(x, value.register_type) for x in value.pieces(value.piece_width)]
            elif isinstance(value, Matrix):
                flat.append(value.value)
            else:
                raise self.refusal("a memref cannot be chosen or carried at run time")
        return flat

    def _rebuild(self, like: Sequence[Any], flat: Sequence[SSAValue]) -> list[Any]:
        remaining: Iterator[SSAValue] = iter(flat)

        def rebuilt(value: Vector | Matrix) -> Any:
            if isinstance(value, Matrix):
                return Matrix(next(remaining))
            if value.is_paired:
                return pairs.join(*map(rebuilt, pairs.split(value))).labelled(value.element)
            pieces = value.pieces(value.piece_width)
            lanes = [lane for piece in pieces for lane in parts_of(next(remaining), len(piece))]
            return value.with_lanes(lanes).reshape(value.shape)

        return [rebuilt(value) for value in like]

    def built_in(self, name: str, axis: int | None = None) -> Vector:
        """Return one of SPIR-V's input variables, or one axis of it."""
        width = 1 if axis is None else 3
        loaded = type_of("i32", width)
        pointer = self.interface.built_in(self, name, loaded)
        value = self.pure("spirv.Load", [pointer], loaded)
        return Vector.of(self, Part(value, axis or 0, width), "index")

    def from_host(self, number: Size, name: str) -> Vector:
        """Return an index that the host works out for each launch."""
        if isinstance(number, int):
            return Vector.of(self, number, "index")
        if name not in self.globals:
            self.globals[name] = Part(self.interface.push_constant(name, "i32", number))
        return Vector.of(self, self.globals[name], "index")

    def invocations(self) -> Vector:
        """Return how many invocations a workgroup has."""
        sizes = enumerate(self.spec.local_size)
        x, y, z = (self.from_host(size, f"block_size{axis}") for axis, size in sizes)
        return x * y * z

    def hidden_zero(self) -> SSAValue:
        return self.scalar((self.built_in("NumWorkgroups", 0) >> 31).lane)

    def acquire_release(self, orders_buffers: bool = True) -> str:
        """Return the memory semantics that order workgroup memory, and by default buffers too."""
        semantics = "AcquireRelease|WorkgroupMemory" + "|UniformMemory" * orders_buffers
        return f"#spirv.memory_semantics<{semantics}>"

    def barrier(self, orders_buffers: bool = True, scope: str = "Workgroup") -> None:
        # gpu.barrier orders all memory, and MLIR's lowering of it only workgroup memory.
        self.emit(
            "spirv.ControlBarrier",
            execution_scope=f"#spirv.scope<{scope}>",
            memory_scope=f"#spirv.scope<{scope}>",
            memory_semantics=self.acquire_release(orders_buffers),
        )


def _low_word(value: Vector) -> Vector:
    return pairs.split(value)[0] if value.is_paired else value


def _types(values: Sequence[SSAValue]) -> list[str]:
    return [ir.spelled(value.type) for value in values]
