"""The steps that launch a kernel which the source has as SPIR-V already."""

from xdsl.ir import Operation, OpResult, SSAValue

from vkrun.base.errors import MissingFeatureError
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch.graph import RegionDispatch
from vkrun.compilers.mlir.dispatch.roots import BufferRoot, Roots
from vkrun.compilers.mlir.ir import launches
from vkrun.compilers.mlir.target import CompileTarget
from vkrun.compilers.options import Options
from vkrun.executable.steps import Dispatch, HostStep, Require
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.analysis.reflection import reflect
from vkrun.spirv.parsing import parse


def check_subgroup_size(op: Operation, target: CompileTarget, options: Options) -> None:
    """Refuse a size of subgroups that the device lacks, since only MLIR's kernels emulate one."""
    if (size := options.subgroup_size) not in (None, target.subgroup_size):
        reason = f"the device has no subgroups of {size}, and SPIR-V cannot be emulated"
        raise MissingFeatureError(f"{ir.where(op)}: {reason}")


def steps_of(dispatch: RegionDispatch, module: int, code: bytes, roots: Roots) -> list[HostStep]:
    """Return the launch, and checks of its workgroup size before it.

    Argument i is set 0 binding i, as MLIR's conversion has it.
    """
    op = dispatch.region.op
    [entry], given = reflect(Analysis(parse(code))).entry_points, launches.arguments_of(op)
    if entry.push_constants or any(
        each.set or each.binding >= len(given) or each.array_size != 1 or not each.block
        for each in entry.bindings
    ):
        raise ir.refusal(op, "its SPIR-V needs more than a buffer in set 0 for each argument")
    line, steps = ir.line_of(op), list[HostStep]()
    for axis, wanted, own in zip("xyz", dispatch.workgroup_size, entry.local_size, strict=True):
        said = f"its workgroups have {{0:,}} invocations along {axis}, and its SPIR-V has {{1:,}}"
        if wanted != own:
            steps.append(Require("cmpi.eq", wanted, own, f"line {line}: {said}"))
    buffers = [_whole_buffer(op, given[each.binding], roots) for each in entry.bindings]
    return [*steps, Dispatch(module, buffers, dispatch.grid, lines=[line])]


def _whole_buffer(op: Operation, value: SSAValue, roots: Roots) -> int:
    casts = "memref.cast", "memref.reinterpret_cast"
    while isinstance(value, OpResult) and ir.name_of(value.op) in casts:
        value = value.op.operands[0]
    if not isinstance(root := roots.get(value), BufferRoot) or root.parts:
        raise ir.refusal(op, "outside @main, a kernel that is SPIR-V takes only whole memrefs")
    return root.number
