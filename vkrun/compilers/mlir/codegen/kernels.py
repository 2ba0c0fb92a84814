"""Generating the code of one kernel, with every family of patterns."""

from collections.abc import Callable, Sequence

from xdsl.ir import Operation

# Importing a family of patterns registers it with the converter.
from vkrun.compilers.mlir.codegen import (  # noqa: F401
    arithmetic,
    atomics,
    byte_views,
    complex_numbers,
    control,
    division,
    floats,
    functions,
    ids,
    matrices,
    printing,
    reductions,
    remainders,
    shapes,
    subgroups,
    tiling,
    transfers,
    trigonometry,
    views,
    warps,
)
from vkrun.compilers.mlir.codegen.converter import Converter
from vkrun.compilers.mlir.codegen.interface import Interface, StaleKernelError
from vkrun.compilers.mlir.target import CompileTarget
from vkrun.executable import Expression


def generate(
    target: CompileTarget,
    op: Operation,
    name: str,
    local_size: Sequence[Expression],
    body: Callable[[Converter], None],
) -> Converter:
    """`body` runs again whenever an access rules out a declaration that earlier code relied on."""
    c: Converter | None = None
    while c is None or c.interface.stale:
        interface = Interface(name, local_size, c.interface if c else None)
        lanes = interface.required_lanes or target.subgroup_size
        c = Converter(target._replace(subgroup_size=lanes), op, interface)
        try:
            body(c)
        except StaleKernelError:
            c.interface.stale = True
    return c
