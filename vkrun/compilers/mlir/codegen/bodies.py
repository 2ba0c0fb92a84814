"""The bodies of the kernels that a user writes out: `gpu.func` and `gpu.launch`."""

from collections.abc import Sequence
from typing import Any

from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen import views
from vkrun.compilers.mlir.codegen.converter import Converter
from vkrun.compilers.mlir.codegen.vector import index
from vkrun.compilers.mlir.frontend import launches


def run(c: Converter, op: Operation, arguments: Sequence[Any]) -> None:
    """Lower the body of a kernel, whose last arguments are workgroup and private memory."""
    c.interface.subgroup_size = launches.declared_subgroup_size(op)
    body, shared = ir.body_of(op), ir.get(op, "workgroup_attributions", 0)
    memory = [views.local(c, x, n < shared) for n, x in enumerate(body.args[len(arguments) :])]
    c.run(body, [*arguments, *memory])


def run_launch(c: Converter, launch: Operation) -> None:
    names = ("WorkgroupId", "LocalInvocationId", "NumWorkgroups")
    ids = [c.built_in(name, axis) for name in names for axis in range(3)]
    run(c, launch, [*ids, *(index(c, size) for size in c.interface.local_size)])
