"""The entry point of code generation, in terms of the present converter."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from xdsl.dialects.builtin import ModuleOp, StringAttr, UnitAttr
from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen import kernels, serialiser
from vkrun.compilers.mlir.codegen.converter import Converter
from vkrun.compilers.mlir.codegen.core.interface import KernelBuffer, PushConstant
from vkrun.compilers.mlir.source import Source
from vkrun.compilers.mlir.target import CompileTarget
from vkrun.compilers.options import Options
from vkrun.executable.sizes import GRID, Size
from vkrun.executable.steps import Bound, Limit

_TO_SPIRV = ["arith-expand", "cse", "gpu.module(convert-math-to-spirv)", "convert-gpu-to-spirv"]


class KernelSpec(NamedTuple):
    """What is known of a kernel before its body is emitted."""

    name: str
    ops: Sequence[Operation]
    local_size: Sequence[Size]
    grid: Sequence[Size] = GRID
    cluster: Sequence[Size] = (1, 1, 1)
    dynamic_bytes: Size = 0


class EmittedKernel(NamedTuple):
    """A kernel, and what a dispatch must give it."""

    bindings: Sequence[Any]
    push_constants: Sequence[PushConstant]
    spec_constants: Sequence[Size]
    bounds: Sequence[Bound]
    limits: Sequence[Limit]
    makes_assumptions: bool
    notes: Sequence[str]
    subgroup_size: int | None
    module: Operation
    converter: Converter


def emit(
    spec: KernelSpec,
    target: CompileTarget,
    options: Options,
    body: Callable[[Converter], Sequence[KernelBuffer]],
) -> EmittedKernel:
    """Emit a kernel. `body` returns the buffers to bind."""
    bound: list[KernelBuffer] = []

    def run(c: Converter) -> None:
        c.interface.grid, c.interface.cluster = spec.grid, spec.cluster
        c.interface.dynamic_bytes = spec.dynamic_bytes
        bound[:] = body(c)

    c = kernels.generate(target, options, spec.ops[0], spec.name, spec.local_size, run)
    limits = list(c.indices.bounds.limits.values())
    nodes = c.indices.bounds.nodes[: max((limit.bound + 1 for limit in limits), default=0)]
    module = c.interface.finish(c, "kernel", bound)
    return EmittedKernel(
        [each.key for each in bound],
        c.interface.push_constants,
        [*c.interface.run_time_sizes.values()],
        nodes,
        limits,
        any(each.is_assumption for each in limits),
        c.interface.notes,
        c.interface.emulated_lanes or c.interface.required_lanes,
        module,
        c,
    )


def serialise(emitted: Sequence[EmittedKernel], source: Source) -> list[bytes]:
    """Return the SPIR-V of each kernel."""
    for number, kernel in enumerate(emitted):
        kernel.module.attributes["sym_name"] = StringAttr(f"kernel{number}")
    modules = [kernel.module for kernel in emitted]
    text = ir.to_text(ModuleOp(modules, {"gpu.container_module": UnitAttr()}))
    source.tools.dump("legalised.mlir", text)
    serialised = source.tools.serialise(text, _TO_SPIRV, serialiser.with_line_marks)
    codes = []
    for number, kernel in enumerate(emitted):
        name = f"kernel{number}"
        codes.append(serialiser.complete(serialised[name], source.file_name, kernel.converter))
        source.tools.validate(name, codes[-1])
    return codes
