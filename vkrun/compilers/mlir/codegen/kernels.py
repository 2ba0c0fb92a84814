"""Generating the code of one kernel, with every family of patterns."""

# Importing a family of patterns registers it with the converter.
# ruff: noqa: F401

from collections.abc import Callable, Sequence

from xdsl.ir import Operation

from vkrun.compilers.mlir.codegen import control
from vkrun.compilers.mlir.codegen.converter import Converter
from vkrun.compilers.mlir.codegen.core.interface import Interface, StaleKernelError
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


def generate(
    target: CompileTarget,
    options: Options,
    op: Operation,
    name: str,
    local_size: Sequence[Size],
    body: Callable[[Converter], None],
) -> Converter:
    """`body` runs again whenever an access rules out a declaration that earlier code relied on."""
    c: Converter | None = None
    while c is None or c.interface.stale:
        interface = Interface(name, local_size, c.interface if c else None)
        lanes = interface.required_lanes or target.subgroup_size
        c = Converter(target._replace(subgroup_size=lanes), options, op, interface)
        try:
            body(c)
        except StaleKernelError:
            c.interface.stale = True
    return c
