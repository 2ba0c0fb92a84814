"""A file, as MLIR has parsed and verified it, after the user's own passes."""

import os
from collections.abc import Sequence

from xdsl.ir import Operation
from xdsl.rewriter import Rewriter

from vkrun.base import files
from vkrun.compilers.mlir import ir, passes
from vkrun.compilers.mlir.frontend import attention, branches, repairs, signature
from vkrun.compilers.mlir.tools import Tools

# Folding and deleting dead code, with none of the patterns: several of those are wrong in MLIR 22.
FOLD = "canonicalize{enable-patterns=none}"
# Neither folds an op that it does not convert. `repairs` must come before any pass that does.
_PARSE = ["lift-cf-to-scf", "lower-affine"]


class Source:
    """The module of one file, with the inputs that MLIR 22 gets wrong respelled."""

    def __init__(
        self,
        path: files.Path,
        text: str,
        dump_folder: files.Path | None,
        pipeline: str | None = None,
        follows_schedule: bool = False,
    ) -> None:
        self.file_name = files.shown(os.path.basename(path))
        self.tools = Tools(path, dump_folder, allows_other_dialects=attention.NAME in text)
        self.shown = self.tools.shown
        self.as_written = repairs.without_floor_divisions(
            attention.in_generic_form(ir.without_locations(text))
        )
        self.text = self._after("pipeline", self.as_written, pipeline)
        self.module = self.run("parsed", self.text, _PARSE)
        self.has_schedule = any(
            ir.get(op, "sym_name") == "__transform_main"
            for op in ir.find(self.module, "transform.named_sequence")
        ) and not passes.applies_schedule(pipeline)
        if self.has_schedule and follows_schedule:
            scheduled = self._after("schedule", self.text, passes.SCHEDULE)
            self.module = self.run("parsed", scheduled, _PARSE)
        self._keep_only_the_payload()
        repairs.drop_empty_abis(self.module)
        if branches.move_out_of_kernels(self.module):
            self.module = self.run("structured", ir.to_text(self.module), _PARSE)
        repairs.repair(self.module)

    def _after(self, stage: str, text: str, pipeline: str | None) -> str:
        if pipeline is None:
            return text
        return repairs.without_floor_divisions(self.tools.users_passes(stage, text, pipeline))

    def _keep_only_the_payload(self) -> None:
        """A schedule may stand in a module of its own, and so may what it works on."""
        for op in reversed(list(self.module.walk())):
            is_empty = ir.name_of(op) == "builtin.module" and not ir.children_of(op)
            if op.parent and (is_empty or ir.name_of(op) == "transform.named_sequence"):
                Rewriter.erase_op(op)
        self.module.attributes.pop("transform.with_named_sequence", None)
        while [*map(ir.name_of, ir.children_of(self.module))] == ["builtin.module"]:
            [self.module] = ir.children_of(self.module)
            ir.detach(self.module)

    def run(self, stage: str, text: str, passes: Sequence[str]) -> Operation:
        return ir.parse(self.tools.optimise(stage, text, passes), self.shown)

    def names_of(self, entry: str | None) -> list[str]:
        return signature.names_of(
            signature.choose_entry(self.module, entry, self.shown), self.as_written
        )
