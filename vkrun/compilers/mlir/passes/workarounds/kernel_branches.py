"""Kernels with `cf` branches. MLIR lifts branches to `scf` only inside a `func.func`."""

from typing import Any

from xdsl.dialects import builtin
from xdsl.ir import Block, Operation, Region
from xdsl.rewriter import Rewriter

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.passes.manager import CompilationUnit

_PREFIX = "vkrun_branches"


def outline(unit: CompilationUnit) -> None:
    """Move the body of each such kernel into a function, which the kernel calls."""
    kernels = [
        kernel
        for kernel in ir.find(unit.module, "gpu.func")
        if any(len(region.blocks) > 1 for op in kernel.walk() for region in op.regions)
    ]
    for number, kernel in enumerate(kernels):
        body, name = kernel.detach_region(0), f"{_PREFIX}{number}"
        for end in ir.find(body, "gpu.return"):
            Rewriter.replace_op(end, ir.create("func.return", end.operands, location=end.location))
        outputs = ir.get(kernel, "function_type").outputs
        type_: Any = builtin.FunctionType.from_lists(body.blocks[0].arg_types, outputs.data)
        function = ir.create("func.func", (), (), {"sym_name": f'"{name}"', "function_type": type_})
        function.add_region(body)
        ir.insert_before(kernel, function)
        block = Block(arg_types=type_.inputs)
        for new, old in zip(block.args, body.blocks[0].args, strict=True):
            new.location = old.location  # An argument's name is read from there.
        call = ir.create("func.call", block.args, outputs, {"callee": f"@{name}"})
        block.add_op(end := ir.create("gpu.return", call.results, location=kernel.location))
        ir.insert_before(end, call)
        kernel.add_region(Region(block))


def are_outlined(module: Operation) -> bool:
    return any(ir.get(op, "sym_name").startswith(_PREFIX) for op in ir.find(module, "func.func"))
