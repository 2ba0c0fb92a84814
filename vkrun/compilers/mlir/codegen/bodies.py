"""The bodies of the kernels that a user writes out: `gpu.func` and `gpu.launch`."""

from collections.abc import Sequence
from typing import Any

from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.converter import Converter
from vkrun.compilers.mlir.codegen.ops import views
from vkrun.compilers.mlir.ir import launches


def run(c: Converter, op: Operation, arguments: Sequence[Any]) -> None:
    """Lower the body of a kernel, whose last arguments are workgroup and private memory."""
    body, shared = ir.body_of(op), ir.get(op, "workgroup_attributions", 0)
    memory = [views.local(c, x, n < shared) for n, x in enumerate(body.args[len(arguments) :])]
    c.run(body, [*arguments, *memory])


def run_launch(c: Converter, launch: Operation) -> None:
    ids = launches.ids_of(launch)
    for op, argument in zip(ids, ir.body_of(launch).args, strict=False):
        if argument.first_use:
            c.convert(op)
    run(c, launch, [c.values.get(op.results[0]) for op in ids])
