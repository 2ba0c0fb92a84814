"""Splitting the ops that have no indexing maps of their own into ops that later stages know."""

import functools
from collections.abc import Callable, Sequence

from xdsl.ir import Operation
from xdsl.rewriter import InsertPoint, Rewriter

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.ir import foreign_syntax
from vkrun.compilers.mlir.ir.writer import FunctionWriter, Term
from vkrun.compilers.mlir.passes.decomposition import (
    attention,
    gathers,
    packs,
    pads,
    regions,
    scans,
)
from vkrun.compilers.mlir.passes.safety import size_checks
from vkrun.compilers.mlir.source import Source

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
    foreign_syntax.SCAN: scans.scan,
}
# Only the transform dialect can split a softmax.
_SPLIT_SOFTMAX = """
transform.named_sequence @__transform_main(%root: !transform.any_op) {
  %softmax = transform.structured.match ops{["linalg.softmax"]} in %root
    : (!transform.any_op) -> !transform.any_op
  transform.structured.decompose_interface %softmax : (!transform.any_op) -> !transform.any_op
  transform.yield
}
"""


def split(source: Source, for_a_gpu: bool = False) -> Operation:
    """Return the source's module without those ops, and with assertions of the sizes it states."""
    module = source.module
    for op in ir.find(module, "linalg.softmax", "linalg.pack", "linalg.unpack"):
        if not op.results:
            raise ir.refusal(op, "it can be split into simpler ops only on tensors")
    columns = attention.MOST_COLUMNS_ON_A_GPU if for_a_gpu else attention.MOST_COLUMNS
    writers = _WRITERS | {
        foreign_syntax.ATTENTION: functools.partial(attention.fused, most_columns=columns)
    }
    size_checks.add(module)
    for op in ir.find(module, "tensor.concat"):
        pads.allow_empty_parts(op)
    for op in ir.find(module, "tensor.pad"):
        op.properties.pop("nofold", None)  # Those that must not be folded are written out below.
    found = ir.find(module, *writers)
    if found := [op for op in found if ir.name_of(op) != "tensor.pad" or pads.may_crop(op)]:
        _write_out(source, found, writers)
    if ir.find(module, "linalg.softmax"):
        both = ir.to_text(module) + _SPLIT_SOFTMAX
        text = f"module attributes {{transform.with_named_sequence}} {{{both}}}"
        module, _ = ir.children_of(source.run("decomposed", text, ["transform-interpreter"]))
        ir.detach(module)
    if any(ir.name_of(op).startswith("complex.") for op in module.walk()):
        # A named op would no longer be valid with real arithmetic in its body.
        passes = ["linalg-generalize-named-ops", "convert-complex-to-standard"]
        module = source.run("real", ir.to_text(module), passes)
    return module


def _write_out(source: Source, ops: list[Operation], writers: _Writers) -> None:
    texts = []
    for number, op in enumerate(ops):
        f = FunctionWriter(op, [*map(str, op.operand_types)])
        texts.append(f.text(f"f{number}", writers[ir.name_of(op)](f, op, *f.arguments)))
    functions = ir.children_of(source.run("written", "\n".join(texts), []))
    for op, function in zip(ops, functions, strict=True):
        for inner in function.walk():
            inner.location = op.location
        regions.fill_in(op, function)
        attention.put_score_region(op, function)
        *_, end = ir.children_of(function)
        Rewriter.inline_block(ir.body_of(function), InsertPoint.before(op), op.operands)
        Rewriter.replace_op(op, [], end.operands)
        Rewriter.erase_op(end)
