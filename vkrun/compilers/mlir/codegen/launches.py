"""The kernels that a user writes out: `gpu.func`, `gpu.launch` and `scf.parallel`."""

from collections.abc import Sequence
from typing import Any

from xdsl.dialects.builtin import DictionaryAttr
from xdsl.ir import Operation, SSAValue

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen import views
from vkrun.compilers.mlir.codegen.converter import Converter
from vkrun.compilers.mlir.codegen.vector import index


def declared_size(function: Operation) -> list[int] | None:
    """The workgroup size in a `gpu.func`'s attributes."""
    abi = ir.attribute(f"{{{ir.get(function, 'spirv.entry_point_abi', '')}}}")
    assert isinstance(abi, DictionaryAttr)
    size = abi.data.get("workgroup_size")
    given: list[int] | None = ir.plain(size) if size else ir.get(function, "known_block_size")
    return given and [*given, 1, 1][:3]


def sizes_of(launch: Operation) -> tuple[list[SSAValue], list[SSAValue]]:
    """The grid and the workgroup size of a `gpu.launch` or a `gpu.launch_func`."""
    groups = ir.segments(launch, launch.operands)
    if groups[7]:
        raise ir.refusal(launch, "Vulkan has no clusters")
    return [each for [each] in groups[1:4]], [each for [each] in groups[4:7]]


def arguments_of(launch: Operation) -> list[SSAValue]:
    return ir.segments(launch, launch.operands)[11]


def launched_size(launch: Operation, found: Sequence[object]) -> list[int]:
    size = [each for each in found if isinstance(each, int) and each > 0]
    if len(size) < 3:
        raise ir.refusal(launch, "the workgroup size must be positive constants")
    declared = (
        None if launch.regions else declared_size(ir.lookup(launch, ir.get(launch, "kernel")))
    )
    if declared not in (None, size):
        raise ir.refusal(
            launch, f"it has the workgroup size {size}, and its kernel declares {declared}"
        )
    return size


def run(c: Converter, op: Operation, arguments: Sequence[Any]) -> None:
    """Lower the body of a kernel, whose last arguments are workgroup and private memory."""
    body, shared = ir.body_of(op), ir.get(op, "workgroup_attributions", 0)
    memory = [views.local(c, x, n < shared) for n, x in enumerate(body.args[len(arguments) :])]
    c.run(body, [*arguments, *memory])


def run_launch(c: Converter, launch: Operation) -> None:
    names = ("WorkgroupId", "LocalInvocationId", "NumWorkgroups")
    ids = [c.built_in(name, axis) for name in names for axis in range(3)]
    run(c, launch, [*ids, *(index(c, size) for size in c.interface.local_size)])
