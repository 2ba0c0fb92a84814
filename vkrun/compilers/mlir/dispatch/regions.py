"""The kinds of region: a stretch of a function that becomes the body of one kernel."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch.fingerprint import KernelFingerprint
from vkrun.compilers.mlir.dispatch.linalg.fusion import Group
from vkrun.compilers.mlir.dispatch.linalg.nests import NestAccess
from vkrun.compilers.mlir.dispatch.linalg.schedule import Schedule
from vkrun.compilers.mlir.dispatch.linalg.scores import Scores
from vkrun.executable.sizes import Size

_UNTELLING = "", "linalg.generic", "linalg.fill", "linalg.index", "arith.constant", "func.return"
_MOST_NAMES = 3


@dataclass(frozen=True, eq=False)
class LinalgRegion:
    """Fused linalg ops. They say what to compute, and a strategy has yet to choose how."""

    group: Group
    fingerprint: KernelFingerprint
    no_alias_pairs: frozenset[tuple[int, int]]  # Arguments that its fusion takes not to overlap.
    scores: Scores | None = None  # In an attention, the ops that make an operand of the group.

    @property
    def ops(self) -> list[Operation]:
        before = (op.member for op in self.scores.ops) if self.scores else ()
        return [member.nest.op for member in (*before, *self.group)]


class Window(NamedTuple):
    """The steps of one loop that a dispatch runs, where it runs only some of them."""

    loop: int
    start: Size
    stop: Size


@dataclass(frozen=True, eq=False)
class ScheduledRegion:
    """Fused linalg ops, and how the invocations of one kernel share their work."""

    linalg: LinalgRegion
    schedule: Schedule
    windows: Sequence[Window] = ()  # Only a region of one op has any.
    assumption: Size = 1  # A call in which this is 0 cannot use the schedule.

    @property
    def op(self) -> Operation:
        return self.linalg.ops[0]

    @property
    def fingerprint(self) -> KernelFingerprint:
        return self.linalg.fingerprint


@dataclass(frozen=True, eq=False)
class MergedRegion:
    """Small regions that one workgroup runs in turn, taking the place of each of their own."""

    parts: Sequence[ScheduledRegion]
    fingerprint: KernelFingerprint

    @property
    def op(self) -> Operation:
        return self.parts[0].op


@dataclass(frozen=True, eq=False)
class ParallelRegion:
    """An `scf.parallel`, with an invocation for each of its points."""

    op: Operation
    fingerprint: KernelFingerprint


@dataclass(frozen=True, eq=False)
class SerialRegion:
    """Host code that touches memory, which one invocation runs."""

    ops: Sequence[Operation]
    spilled: Sequence[SSAValue]  # The results that it stores, for later regions to read.

    @property
    def op(self) -> Operation:
        return self.ops[0]


@dataclass(frozen=True, eq=False)
class LaunchRegion:
    """A kernel that the user has written out: a `gpu.launch` or a `gpu.func`."""

    op: Operation  # The launch, or a `gpu.func` that is run on its own.
    kernel: Operation  # The op that has the body.
    arguments: Sequence[SSAValue]  # Those of a `gpu.func`, or what a `gpu.launch` captures.
    cluster: Sequence[Size]
    dynamic_bytes: Size  # Of workgroup memory.


@dataclass(frozen=True, eq=False)
class PrecompiledRegion:
    """A `gpu.launch_func` of a kernel that the source has as SPIR-V already."""

    op: Operation


SharedRegion = ScheduledRegion | MergedRegion | ParallelRegion  # Equal ones share a kernel.
Region = SharedRegion | SerialRegion | LaunchRegion | PrecompiledRegion


def scheduled_parts(region: Region) -> Sequence[ScheduledRegion]:
    """Return the linalg ops of a region with their schedules. Other kinds of region have none."""
    if isinstance(region, MergedRegion):
        return region.parts
    return [region] if isinstance(region, ScheduledRegion) else []


def title_of(region: Region, op_names: Mapping[int, str]) -> str:
    """Return the names that a region's ops have in the source, and the shapes of its main op."""
    if isinstance(region, MergedRegion):
        return f"{title_of(region.parts[0], op_names)}, and {len(region.parts) - 1} more"
    if not isinstance(region, ScheduledRegion):
        return ir.name_of(region.op)
    names = [*dict.fromkeys(op_names.get(line, "") for line in lines_of(region))]
    named = [x for x in names if x not in _UNTELLING and not x.startswith(("arith.", "math."))]
    chosen = named or [x for x in names if x not in _UNTELLING] or [x for x in names if x]
    main = max(region.linalg.group, key=lambda x: math.prod(n or 2 for n in x.nest.extents)).nest
    inputs, outputs = (
        ", ".join(_shape_text(x) for x in side if x.shape) for side in (main.inputs, main.outputs)
    )
    return " ".join(filter(None, [" + ".join(chosen[:_MOST_NAMES]), inputs, "->", outputs or "()"]))


def _shape_text(access: NestAccess) -> str:
    return "x".join("?" if size == ir.DYNAMIC else str(size) for size in access.shape)


def lines_of(region: Region | LinalgRegion) -> list[int]:
    """Return the source lines of a region. An op that MLIR has fused keeps its own in the body."""
    if isinstance(region, MergedRegion):
        return sorted({line for part in region.parts for line in lines_of(part)})
    linalg = region.linalg if isinstance(region, ScheduledRegion) else region
    if not isinstance(linalg, LinalgRegion):
        return [ir.line_of(linalg.op)]
    ops = (inner for op in linalg.ops for inner in op.walk())
    lines = {ir.line_of(op) for op in ops if ir.name_of(op) != "linalg.yield"}
    return sorted(lines - {0}) or [0]
