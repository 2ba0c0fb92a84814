"""The entry point of code generation: analyse a kernel, emit it once, and declare its variables."""

# Importing a family of patterns registers it with the converter.
# ruff: noqa: F401

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from xdsl.ir import Operation

from vkrun.compilers.mlir.codegen import control
from vkrun.compilers.mlir.codegen.analysis.buffers import find_buffer_uses
from vkrun.compilers.mlir.codegen.analysis.dataflow import DataFlow
from vkrun.compilers.mlir.codegen.analysis.subgroups import plan_subgroups
from vkrun.compilers.mlir.codegen.converter import Converter
from vkrun.compilers.mlir.codegen.core.builder import Requirements
from vkrun.compilers.mlir.codegen.core.interface import KernelBuffer, PushedScalar
from vkrun.compilers.mlir.codegen.core.marks import Mark
from vkrun.compilers.mlir.codegen.core.spec import KernelSpec, SubgroupPlan
from vkrun.compilers.mlir.codegen.linalg import tiling
from vkrun.compilers.mlir.codegen.math import division, floats, functions, remainders, trigonometry
from vkrun.compilers.mlir.codegen.matrices import matrix_ops
from vkrun.compilers.mlir.codegen.ops import (
    arithmetic,
    atomics,
    byte_views,
    complex_numbers,
    ids,
    printing,
    reductions,
    shapes,
    transfers,
    views,
)
from vkrun.compilers.mlir.codegen.subgroups import collectives, warps
from vkrun.compilers.mlir.target import CompileTarget
from vkrun.compilers.options import Options
from vkrun.executable.sizes import Size
from vkrun.executable.steps import Bound, Limit


class EmittedKernel(NamedTuple):
    """A kernel as a `gpu.module`, with what a dispatch of it must give and check."""

    module: Operation
    bindings: Sequence[Any]  # The key of each storage buffer.
    push_constants: Sequence[PushedScalar]
    spec_constants: Mapping[str, Size]  # In the order of their ids.
    bounds: Sequence[Bound]
    limits: Sequence[Limit]
    notes: Sequence[str]
    # The serialiser reads the rest.
    local_size: Sequence[Size]
    subgroups: SubgroupPlan
    requirements: Requirements
    marks: Sequence[Mark]

    @property
    def makes_assumptions(self) -> bool:
        """Whether a call that breaks one of its limits needs another kernel, and is not refused."""
        return any(limit.is_assumption for limit in self.limits)

    @property
    def subgroup_size(self) -> int | None:
        """The size of the subgroups that the source sees, unless it is the device's usual one."""
        return self.subgroups.emulated_size or self.subgroups.required_size


def emit(
    spec: KernelSpec,
    target: CompileTarget,
    options: Options,
    body: Callable[[Converter], Sequence[KernelBuffer]],
) -> EmittedKernel:
    """Return a kernel whose code `body` emits. That runs once, and returns the buffers to bind."""
    flow = DataFlow(spec)
    uses = find_buffer_uses(flow, target)
    subgroups = plan_subgroups(spec, flow, uses, target, options.subgroup_size)
    c = Converter(spec, target, options, uses, subgroups)
    bound = body(c)
    module, limits = c.interface.finish(c, bound), [*c.indices.bounds.limits.values()]
    return EmittedKernel(
        module,
        bindings=[buffer.key for buffer in bound],
        push_constants=c.interface.push_constants,
        spec_constants=c.interface.spec_constants,
        bounds=c.indices.bounds.nodes[: max((limit.bound + 1 for limit in limits), default=0)],
        limits=limits,
        notes=[*dict.fromkeys(c.notes)],
        local_size=spec.local_size,
        subgroups=subgroups,
        requirements=c.requirements,
        marks=[*c.marks],
    )
