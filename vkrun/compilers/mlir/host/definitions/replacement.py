"""Putting our definitions in the place of the ops that have one."""

import math

from xdsl.ir import Operation
from xdsl.rewriter import Rewriter

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.host.definitions import accesses, numbers, vectors
from vkrun.compilers.mlir.host.definitions.functions import (
    DEFINITION_PREFIX,
    Definition,
    Definitions,
)

_NOT_LOWERED = "vector.multi_reduction", "vector.scan"


def _definition_of(op: Operation) -> Definition | None:
    name = ir.name_of(op)
    if any(map(ir.is_tensor, op.operands)):
        return None
    if name in ("vector.extract", "vector.insert") and ir.DYNAMIC in ir.get(op, "static_position"):
        return accesses.extract_or_insert
    return (
        accesses.DEFINITIONS.get(name) or vectors.DEFINITIONS.get(name) or numbers.definition_of(op)
    )


def needs_bufferising(module: Operation) -> bool:
    """Return whether some op can get its definition only once it works on memrefs or on scalars."""
    on_tensors = (op for op in module.walk() if any(map(ir.is_tensor, op.operands)))
    return any(
        ir.name_of(op) in accesses.DEFINITIONS or numbers.definition_of(op) for op in on_tensors
    )


def define(module: Operation, definitions: Definitions) -> None:
    for op in ir.find(module, "vector.mask"):
        _unmask(op)
    for op in ir.find(module, "vector.type_cast"):
        shape = ir.shape_of(op.operands[0].type)
        if math.prod(shape[-1:]).bit_count() > 1:
            raise ir.refusal(op, "the CPU pads a vector whose length is no power of two")
    for function in ir.find(module, "func.func"):
        if not ir.get(function, "sym_name").startswith(DEFINITION_PREFIX):
            for op in list(function.walk()):
                if definition := _definition_of(op):
                    definitions.replace(op, definition)


def replace_in_host_program(module: Operation, definitions: Definitions) -> None:
    """Replace only the ops that need it. MLIR's own code for the others is faster."""
    for op in ir.find(module, "vector.mask"):
        _unmask(op)
    for op in list(module.walk()):
        is_needed = ir.get(op, "vkrun.masked") or ir.name_of(op) in _NOT_LOWERED
        if definition := _definition_of(op) if is_needed else numbers.definition_of(op):
            definitions.replace(op, definition)


def _unmask(mask: Operation) -> None:
    """Take the op out of its `vector.mask`, and give it the mask as a last operand."""
    op, *_ = ir.children_of(mask)
    if not _definition_of(op):
        return
    on, *passed = mask.operands
    ir.insert_before(mask, ir.body_of(mask).detach_op(op))
    op.operands = [*op.operands, on]
    op.attributes["vkrun.masked"] = ir.attribute("unit")
    chosen = [ir.create("arith.select", [on, *op.results, x], op.result_types) for x in passed]
    Rewriter.replace_op(mask, chosen, None if chosen else op.results)
