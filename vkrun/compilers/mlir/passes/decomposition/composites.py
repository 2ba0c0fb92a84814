"""Splitting the ops that have no indexing maps of their own into ops that later stages know."""

import functools
from collections.abc import Callable, Sequence

from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.ir import foreign_syntax
from vkrun.compilers.mlir.ir.writer import FunctionWriter, Term
from vkrun.compilers.mlir.passes.decomposition import (
    attention,
    attention_loops,
    attention_products,
    gathers,
    packs,
    pads,
    regions,
    scans,
    scatters,
    sorts,
)
from vkrun.compilers.mlir.passes.fusion import rematerialization
from vkrun.compilers.mlir.passes.manager import CompilationUnit
from vkrun.compilers.mlir.source import Source

_CPU_ROWS, _GPU_ROWS = 64, 8192  # A scan with so many keeps a device busy with one invocation each.
# Each takes a writer, the op and its operands, and writes what the op means.
_Writers = dict[str, Callable[..., Sequence[Term]]]
_WRITERS: _Writers = {
    "tensor.bitcast": gathers.bitcast,
    "tensor.reshape": gathers.reshape,
    "tensor.gather": gathers.gather,
    "tensor.scatter": gathers.scatter,
    "tensor.pad": pads.pad,
    "linalg.pack": packs.pack,
    "linalg.unpack": packs.unpack,
    **dict.fromkeys(foreign_syntax.SCANS, functools.partial(scans.scan, enough_rows=0)),
    **dict.fromkeys(foreign_syntax.SCATTERS, scatters.scatter),
    **dict.fromkeys(foreign_syntax.SORTS, sorts.sort),
    **dict.fromkeys(foreign_syntax.TOPKS, sorts.topk),
}


def parallelize(unit: CompilationUnit) -> None:
    """Write each long attention and scan of a function as several ops, which can fill a device."""
    target = unit.target
    has_matrices = bool(target.cooperative_matrices) and not target.is_cpu
    write_attention = functools.partial(attention_products.attention, has_matrices=has_matrices)
    write_scan = functools.partial(
        scans.scan, enough_rows=_CPU_ROWS if target.is_cpu else _GPU_ROWS
    )
    writers: _Writers = {foreign_syntax.ATTENTION: write_attention}
    writers |= dict.fromkeys(foreign_syntax.SCANS, write_scan)
    found = [
        op
        for op in filter(rematerialization.is_unscheduled, ir.find(unit.module, *writers))
        if ir.name_of(op) != foreign_syntax.ATTENTION or attention_products.is_long(op)
    ]
    if found:
        replace(unit.source, found, writers)


def decompose(unit: CompilationUnit) -> None:
    """Replace each op that has a writer by the ops that it writes. Plain pads are left to MLIR."""
    for op in ir.find(unit.module, "linalg.softmax", "linalg.pack", "linalg.unpack"):
        if not op.results:
            raise ir.refusal(op, "it can be split into simpler ops only on tensors")
    for op in ir.find(unit.module, "tensor.pad"):
        op.properties.pop("nofold", None)  # Those that must not be folded are written out below.
    write_attention = functools.partial(attention_loops.attention, is_cpu=unit.target.is_cpu)
    writers = _WRITERS | {foreign_syntax.ATTENTION: write_attention}
    found = ir.find(unit.module, *writers)
    if found := [op for op in found if ir.name_of(op) != "tensor.pad" or pads.may_crop(op)]:
        replace(unit.source, found, writers)


def replace(source: Source, ops: list[Operation], writers: _Writers) -> None:
    """Write a function for each op, have MLIR parse them all, and inline each in its op's place."""
    texts = []
    for number, op in enumerate(ops):
        f = FunctionWriter(op, [*map(str, op.operand_types)])
        texts.append(f.text(f"f{number}", writers[ir.name_of(op)](f, op, *f.arguments)))
    functions = ir.children_of(source.run_mlir_opt("\n".join(texts), []))
    for op, function in zip(ops, functions, strict=True):
        for inner in function.walk():
            inner.location = op.location
        regions.replace_placeholders(op, function)
        attention.inline_score_region(op, function)
        ir.replace_with_body(op, function, op.operands)
