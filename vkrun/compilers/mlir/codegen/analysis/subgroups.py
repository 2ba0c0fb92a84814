"""The size of a kernel's subgroups, and whether the device's own can serve or are emulated."""

import math

from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.analysis.dataflow import DataFlow
from vkrun.compilers.mlir.codegen.converter import COLLECTIVES, has_subgroup_collectives
from vkrun.compilers.mlir.codegen.core.spec import BufferUses, KernelSpec, SubgroupPlan
from vkrun.compilers.mlir.codegen.matrices import matrix_ops, native_matrices
from vkrun.compilers.mlir.codegen.ops import views
from vkrun.compilers.mlir.ir import launches
from vkrun.compilers.mlir.target import CompileTarget

_WARP = 32  # What code means by a subgroup, if it is written for other hardware and does not say.
_MOST_LANES = 128
_IDS = "gpu.lane_id", "gpu.subgroup_id", "gpu.num_subgroups"


def plan_subgroups(
    spec: KernelSpec, flow: DataFlow, uses: BufferUses, target: CompileTarget, asked: int | None
) -> SubgroupPlan:
    """Choose a kernel's subgroups. `asked` is the size that the user gives, if any."""
    kernels = flow.find("gpu.func", "gpu.launch")
    if not kernels:
        return SubgroupPlan()  # vkrun's own schedules take the device's subgroups as they are.
    stated = asked or launches.declared_subgroup_size(kernels[0])
    widths = _exchange_widths(flow)
    widest = max((x for x in widths if x and x <= _MOST_LANES), default=0)
    matrices = flow.find(*matrix_ops.NAMES)

    size = _WARP if target.emulates_subgroups else target.subgroup_size
    target = target._replace(subgroup_size=size)
    is_for_warps = bool(matrices) or (widest > _WARP // 2 and spec.most_invocations > _WARP)
    if stated:
        size = stated if target.is_a_device else size
    elif widest > size:
        size = _power_of_two(widest)
    elif target.is_a_device and is_for_warps and widest <= _WARP < size:
        size = _WARP  # On a device such as AMD's, which has more.
    required = size if size != target.subgroup_size and _can_require(spec, target, size) else None
    target = target._replace(subgroup_size=required or target.subgroup_size)

    # Each reason for emulation asks for a least number of lanes.
    lanes = [ir.get(op, "warp_size") for op in flow.ops if _distributes_values(op)]
    needs_full_subgroups = any(x and x > 1 for x in widths) and not target.fills_subgroups
    if size != target.subgroup_size or needs_full_subgroups or _is_unsafe(spec, flow, target):
        lanes.append(size)
    if None in widths and not spec.has_static_size and max(lanes, default=size) < _WARP:
        lanes.append(_WARP)  # A width that is not constant may well be the size of the workgroup.
    if matrices and (lanes or not all(_is_native(x, spec, flow, uses, target) for x in matrices)):
        # A workgroup that is no whole number of warps cannot have been written for them.
        lanes.append(math.gcd(spec.most_invocations, _WARP))
    if lanes and widest > max(lanes):
        lanes.append(_power_of_two(widest))
    emulated = (stated or max(lanes)) if lanes else None
    return SubgroupPlan(required, emulated, reconverges=bool(flow.find(*COLLECTIVES)))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _exchange_widths(flow: DataFlow) -> list[int | None]:
    """Return how many lanes each exchange spans, or None where that is not constant."""
    widths: list[int | None] = []
    for op, name in flow.ops.items():
        if name == "gpu.shuffle":
            widths.append(flow.constant(op.operands[2]))
        elif name in ("gpu.rotate", "gpu.warp_execute_on_lane_0"):
            widths.append(ir.get(op, "width" if name == "gpu.rotate" else "warp_size"))
        elif name == "gpu.subgroup_reduce" and (cluster := ir.get(op, "cluster_size")):
            widths.append(cluster * ir.get(op, "cluster_stride", 1))
        elif name == "gpu.subgroup_broadcast":
            widths += (x + 1 for x in map(flow.constant, op.operands[1:]) if x is not None)
    return widths


def _can_require(spec: KernelSpec, target: CompileTarget, lanes: int) -> bool:
    fits = spec.most_invocations <= lanes * target.max_sized_subgroups
    return lanes in target.subgroup_sizes and spec.is_whole_subgroups(lanes) and fits


def _distributes_values(op: Operation) -> bool:
    """Return whether an op is a warp whose lane 0 trades values with the other lanes."""
    if ir.name_of(op) != "gpu.warp_execute_on_lane_0":
        return False
    return bool(op.results) or op.operand_types[1:] != ir.body_of(op).arg_types


def _is_unsafe(spec: KernelSpec, flow: DataFlow, target: CompileTarget) -> bool:
    """Return whether the device's own subgroups may give this kernel wrong results."""
    if target.emulates_subgroups:
        return bool(flow.find(*COLLECTIVES, *_IDS, "gpu.subgroup_size"))
    if not target.reconverges and any(
        _may_diverge(op) and has_subgroup_collectives(op) for op in flow.ops
    ):
        return True
    is_flat = [*spec.local_size[1:]] == [1, 1]
    spans_rows = not is_flat and not spec.is_whole_subgroups(target.subgroup_size)
    return target.misnumbers_subgroups and spans_rows and bool(flow.find(*COLLECTIVES, *_IDS))


def _may_diverge(op: Operation) -> bool:
    if ir.name_of(op) == "scf.for":
        return any(ir.constant_of(bound) is None for bound in op.operands[:3])
    return bool(op.regions) and ir.name_of(op).startswith("scf.")


def _is_native(
    op: Operation, spec: KernelSpec, flow: DataFlow, uses: BufferUses, target: CompileTarget
) -> bool:
    """Return whether a matrix op can be one on cooperative matrices."""
    for memref in filter(ir.is_memref, op.operands):
        keys = [*map(views.key_of, flow.aliases(memref))]
        is_retyped = ir.element_of(memref.type) != "i32" and not uses.swapped.isdisjoint(keys)
        if is_retyped or not uses.viewed.isdisjoint(keys):
            return False
    return native_matrices.can_lower(op, spec, target)
