"""The `gpu` dialect: barriers, and exchange within a subgroup or a workgroup."""

import functools
from collections.abc import Callable, Sequence

from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen import memory
from vkrun.compilers.mlir.codegen.converter import Converter, pattern
from vkrun.compilers.mlir.codegen.core import casts
from vkrun.compilers.mlir.codegen.core.builder import Part, parts_of, type_of
from vkrun.compilers.mlir.codegen.core.vector import Vector, compute, index, unroll
from vkrun.compilers.mlir.codegen.indices import pairs
from vkrun.compilers.mlir.codegen.ops import reductions
from vkrun.compilers.mlir.codegen.subgroups import emulation
from vkrun.compilers.mlir.target import WIDTH
from vkrun.spirv.generated_grammar import Capability

_SUBGROUP = "#spirv.scope<Subgroup>"
_OF_SUBGROUP = {
    "gpu.lane_id": "SubgroupLocalInvocationId",
    "gpu.subgroup_id": "SubgroupId",
    "gpu.num_subgroups": "NumSubgroups",
    "gpu.subgroup_size": "SubgroupSize",
}
_REDUCTIONS = {
    "addi": "IAdd",
    "muli": "IMul",
    "addf": "FAdd",
    "mulf": "FMul",
    "minsi": "SMin",
    "minui": "UMin",
    "maxsi": "SMax",
    "maxui": "UMax",
    "andi": "BitwiseAnd",
    "ori": "BitwiseOr",
    "xori": "BitwiseXor",
}


@pattern(*_OF_SUBGROUP)
def of_subgroup(c: Converter, op: Operation) -> Vector:
    return _as_the_source_sees_it(c, _OF_SUBGROUP[ir.name_of(op)])


def _as_the_source_sees_it(c: Converter, name: str) -> Vector:
    return emulation.built_in(c, name) if c.subgroups.emulated_size else of_hardware(c, name)


def of_hardware(c: Converter, name: str) -> Vector:
    c.require("GroupNonUniform")
    c.requirements.capabilities.add(Capability.GroupNonUniform)
    if name != "NumSubgroups":
        return c.built_in(name)
    # lavapipe 22.3 does not count a last subgroup that is only partly full.
    size = c.built_in("SubgroupSize")
    return compute("arith.maxui", c.built_in(name), (size + (c.invocations() - 1)) // size)


@pattern("gpu.barrier")
def barrier(c: Converter, op: Operation) -> None:
    c.barrier()


def _across(c: Converter, name: str, value: Vector, *lane: Vector, **attributes: str) -> Vector:
    """Emit a subgroup instruction for each piece, in 32 bits, which need no device feature."""
    if value.is_paired:
        words = (_across(c, name, each, *lane, **attributes) for each in pairs.split(value))
        return pairs.join(*words).labelled(value.element)
    wide = value
    if ir.bits_of(value.element) < 32:
        wide = casts.convert(value, "f32" if ir.is_float(value.element) else "i32")
    attributes["execution_scope"] = _SUBGROUP
    lanes = []
    for piece in wide.pieces(WIDTH if lane == () else 1):
        operands = [c.pack(piece, wide.register_type), *(c.scalar(each.lane) for each in lane)]
        result = type_of(wide.register_type, len(piece))
        [found] = c.emit(f"spirv.GroupNonUniform{name}", operands, [result], (), **attributes)
        lanes += parts_of(found, len(piece))
    return casts.convert(wide.with_lanes(lanes).reshape(value.shape), value.element)


def from_lane(c: Converter, value: Vector, lane: Vector) -> Vector:
    """Return the value that another lane of the subgroup has."""
    if c.subgroups.emulated_size:
        return emulation.from_lane(c, value, lane)
    c.require("GroupNonUniformShuffle")
    return _across(c, "Shuffle", value, lane)


def _own_lane(c: Converter) -> Vector:
    return _as_the_source_sees_it(c, "SubgroupLocalInvocationId").labelled("i32")


def _is_elected(c: Converter) -> Vector:
    [elected] = c.emit("spirv.GroupNonUniformElect", (), ["i1"], execution_scope=_SUBGROUP)
    return Vector.of(c, Part(elected), "i1")


def reduce_subgroup(c: Converter, name: str, value: Vector) -> Vector:
    c.require("GroupNonUniformArithmetic")
    kind = name.removeprefix("arith.")
    if kind in ("minnumf", "maxnumf", "minimumf", "maximumf"):
        return _extreme(c, kind, value)
    if value.is_paired:
        return _reduce_pairs(c, name, value)
    c.requirements.exact_floats |= ir.is_float(value.element) and not c.is_fast
    total = _across(c, _REDUCTIONS[kind], value, group_operation="#spirv.group_operation<Reduce>")
    if kind == "addf" and not c.is_fast:
        # The instruction starts from 0.0, so it loses the sign of a sum of nothing but -0.0.
        all_negative = (
            reduce_subgroup(c, "arith.andi", casts.to_bits(casts.convert(value, "f32"))) < 0
        )
        return (all_negative & total.equals(0)).choose(-0.0, total)
    return total


def _reduce_pairs(c: Converter, name: str, value: Vector) -> Vector:
    """Reduce an i64 on a device without any. Each active lane shows its words to all the others."""
    total, own = value, c.built_in("SubgroupLocalInvocationId")
    for lane in range(c.target.subgroup_size):
        is_own = own.equals(lane)
        is_active, *words = (
            reduce_subgroup(c, "arith.ori", is_own.choose(each.labelled("i32"), 0))
            for each in (own.constant(1), *pairs.split(value))
        )
        both = compute(name, total, pairs.join(*words).labelled(value.element))
        total = (is_active.equals(1) & (is_own ^ 1)).choose(both, total)
    return total


def _extreme(c: Converter, kind: str, value: Vector) -> Vector:
    """Reduce floats to their extreme, by integer keys.

    Float instructions lose NaNs and signs of 0.
    """
    wide = value if value.element == "f64" else casts.convert(value, "f32")
    most = (1 << ir.bits_of(wide.element) - 1) - 1

    def reordered(bits: Vector) -> Vector:
        return (bits < 0).choose(bits ^ most, bits)

    # Both ends are the bits of NaNs. A NaN goes to the end that wins, or to the one that loses.
    end = most if kind in ("maximumf", "minnumf") else ~most
    keys = unroll("math.isnan", [wide], "i1").choose(end, reordered(casts.to_bits(wide)))
    best = reduce_subgroup(c, f"arith.{kind[:3]}si", keys)
    return casts.convert(casts.from_bits(reordered(best), wide.element), value.element)


def _reduce_lanes(c: Converter, name: str, value: Vector) -> Vector:
    return (emulation.reduce if c.subgroups.emulated_size else reduce_subgroup)(c, name, value)


def require_lanes(c: Converter, width: Vector) -> None:
    """Refuse an exchange that reaches across more invocations than a subgroup has."""
    if c.spec.most_invocations <= c.lanes:
        return
    found = f"subgroups have {c.lanes} here: --subgroup-size gives them more"
    if isinstance(width.lane, int):
        if width.lane > c.lanes:
            raise c.unsupported(f"spans {width.lane} invocations, and {found}")
        return
    message = f"{ir.name_of(c.op)} spans {{0}} invocations, and {found}"
    if not c.indices.require(width, (0, c.lanes), message):
        raise c.refusal("its width must follow from constants, arguments and gpu.subgroup_size")


@pattern("gpu.shuffle")
def shuffle(
    c: Converter, op: Operation, value: Vector, offset: Vector, width: Vector
) -> list[Vector]:
    require_lanes(c, width)
    own, mode = _own_lane(c), ir.get(op, "mode")
    steps = {"xor": "arith.xori", "up": "arith.subi", "down": "arith.addi"}
    source = offset if mode == "idx" else compute(steps[mode], own, offset)
    valid = compute("cmpi.ult", source, width) & (
        source < _as_the_source_sees_it(c, "SubgroupSize")
    )
    return [from_lane(c, value, valid.choose(source, own)), valid]


@pattern("gpu.rotate")
def rotate(c: Converter, op: Operation, value: Vector) -> list[Vector]:
    own, width = _own_lane(c), ir.get(op, "width")
    require_lanes(c, index(c, width))
    source = own - own % width + (own + ir.get(op, "offset")) % width
    return [from_lane(c, value, source), own < width]


@pattern("gpu.subgroup_broadcast")
def broadcast(c: Converter, op: Operation, value: Vector, *lane: Vector) -> Vector:
    if lane and isinstance(lane[0].lane, int):
        require_lanes(c, lane[0] + 1)
    elif lane and c.indices.is_argument(lane[0]):
        size = c.lanes
        message = f"it reads lane {{0}}, and subgroups have {size}: --subgroup-size gives them more"
        c.indices.require(lane[0], (0, size - 1), message)
    return from_lane(c, value, lane[0] if lane else _reduce_lanes(c, "arith.minui", _own_lane(c)))


@pattern("gpu.subgroup_reduce")
def subgroup_reduce(c: Converter, op: Operation, value: Vector) -> Vector:
    name, size = reductions.combiner(ir.get(op, "op"), value.element), ir.get(op, "cluster_size")
    if size is None:
        return _reduce_lanes(c, name, value)
    stride = ir.get(op, "cluster_stride", 1)
    require_lanes(c, index(c, size * stride))
    for step in range(size.bit_length() - 1):
        value = compute(name, value, from_lane(c, value, _own_lane(c) ^ (stride << step)))
    return value


@pattern("gpu.all_reduce")
def all_reduce(c: Converter, op: Operation, value: Vector) -> Vector:
    if (kind := ir.get(op, "op")) is not None:
        return reduce_workgroup(c, op, reductions.combiner(kind, value.element), value)
    return _gather(c, op, value, lambda *pair: c.run(ir.body_of(op), pair)[0])


def reduce_workgroup(c: Converter, key: object, name: str, value: Vector) -> Vector:
    """Combine a scalar over the workgroup. Every invocation gets the result."""
    combine = functools.partial(compute, name)
    # lavapipe 22.3 numbers the subgroups wrongly in a workgroup of more than one dimension.
    flat = [*c.spec.local_size[1:]] == [1, 1]
    if not flat or "GroupNonUniformArithmetic" not in c.target.capabilities:
        return _gather(c, key, value, combine)
    slots = of_hardware(c, "SubgroupId"), of_hardware(c, "NumSubgroups")
    return _gather(c, key, reduce_subgroup(c, name, value), combine, slots)


def _gather(
    c: Converter,
    key: object,
    value: Vector,
    combine: Callable[[Vector, Vector], Vector],
    slots: Sequence[Vector] = (),
) -> Vector:
    """Combine one value from each slot, through workgroup memory. By default a slot is a thread."""
    size = c.spec.most_invocations
    own, count = slots or (c.built_in("LocalInvocationIndex"), c.invocations())
    partials = c.interface.buffer(key, "partials", value.element, size, "Workgroup")
    first_in_slot = _is_elected(c) if slots else None
    memory.write(c, partials, own, value, first_in_slot)
    c.barrier(orders_buffers=False)
    totals: list[Vector] = c.count(
        [index(c, 1), count, index(c, 1)],
        [memory.read(c, partials, index(c, 0))],
        lambda slot, carried: [combine(carried[0], memory.read(c, partials, slot))],
    )
    c.barrier(orders_buffers=False)  # A loop may come back and write the partials again.
    return totals[0]
