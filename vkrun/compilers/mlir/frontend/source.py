"""A file, as MLIR has parsed and verified it."""

import os
from collections.abc import Sequence

from xdsl.ir import Operation

from vkrun.base import files
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.frontend import repairs, signature
from vkrun.compilers.mlir.tools import Tools

# Folding and deleting dead code, with none of the patterns: several of those are wrong in MLIR 22.
FOLD = "canonicalize{enable-patterns=none}"
# Neither folds an op that it does not convert. `repairs` must come before any pass that does.
_PARSE = ["lift-cf-to-scf", "lower-affine"]
# These have no indexing maps, and only the transform dialect splits them into ops that do.
_COMPOSITE = ("linalg.softmax", "linalg.pack", "linalg.unpack")
_DECOMPOSE = """
transform.named_sequence @__transform_main(%root: !transform.any_op) {
  %softmax = transform.structured.match ops{["linalg.softmax"]} in %root
    : (!transform.any_op) -> !transform.any_op
  transform.structured.decompose_interface %softmax : (!transform.any_op) -> !transform.any_op
  %pack = transform.structured.match ops{["linalg.pack"]} in %root
    : (!transform.any_op) -> !transform.op<"linalg.pack">
  transform.structured.lower_pack %pack : (!transform.op<"linalg.pack">)
    -> (!transform.op<"tensor.pad">, !transform.op<"tensor.expand_shape">,
        !transform.op<"linalg.transpose">)
  %unpack = transform.structured.match ops{["linalg.unpack"]} in %root
    : (!transform.any_op) -> !transform.op<"linalg.unpack">
  transform.structured.lower_unpack %unpack : (!transform.op<"linalg.unpack">)
    -> (!transform.op<"tensor.empty">, !transform.op<"linalg.transpose">,
        !transform.op<"tensor.collapse_shape">, !transform.op<"tensor.extract_slice">)
  transform.yield
}
"""


class Source:
    """The module of one file, with the inputs that MLIR 22 gets wrong respelled."""

    def __init__(self, path: files.Path, text: str, dump_folder: files.Path | None) -> None:
        self.file_name = files.shown(os.path.basename(path))
        self.tools = Tools(path, dump_folder)
        self.shown = self.tools.shown
        self._text = repairs.without_floor_divisions(ir.without_locations(text))
        self.module = self.run("parsed", self._text, _PARSE)
        repairs.repair(self.module)

    def run(self, stage: str, text: str, passes: Sequence[str]) -> Operation:
        return ir.parse(self.tools.optimise(stage, text, passes), self.shown)

    def names_of(self, entry: str | None) -> list[str]:
        return signature.names_of(
            signature.choose_entry(self.module, entry, self.shown), self._text
        )

    def decomposed(self, module: Operation) -> Operation:
        if not (found := ir.find(module, *_COMPOSITE)):
            return module
        for op in found:
            if not op.results:
                raise ir.refusal(op, "MLIR splits it into simpler ops only on tensors")
        both = ir.to_text(module) + _DECOMPOSE
        text = f"module attributes {{transform.with_named_sequence}} {{{both}}}"
        result, _ = ir.children_of(self.run("decomposed", text, ["transform-interpreter"]))
        ir.detach(result)
        return result
