"""A file, as MLIR has parsed and verified it, after the user's own passes."""

import os
import re
from collections.abc import Sequence

from xdsl.ir import Operation
from xdsl.rewriter import Rewriter

from vkrun.base import files
from vkrun.base.errors import InputError, about
from vkrun.base.progress import Progress
from vkrun.compilers.mlir import ir, preprocessing, user_pipeline
from vkrun.compilers.mlir.analysis import destinations
from vkrun.compilers.mlir.ir import foreign_syntax
from vkrun.compilers.mlir.pass_lists import TO_SCF
from vkrun.compilers.mlir.tools import Tools

_ABOUT_THE_SCHEDULE = (
    "the file's transform schedule (if it has been applied already, remove it with "
    "--test-transform-dialect-erase-schedule)"
)
_RUNNABLE = "llvm.", "builtin.module", "gpu.binary", "gpu.launch_func"
_NOT_LLVM = re.compile(r'^ *(%\S+ = )?"(?!llvm\.|builtin\.module)[\w.]+"\(', re.MULTILINE)


class Source:
    """The module of one file, and the tools that compile it.

    `as_written` is its text before the user's pipeline, and `text` is that after it.
    """

    def __init__(
        self,
        path: files.Path,
        text: str,
        tools: Tools,
        pipeline: str | None = None,
        follows_schedule: bool = False,
    ) -> None:
        self.file_name = files.shown(os.path.basename(path))
        self.tools = tools
        self.shown = self.tools.shown
        self.progress = Progress(delay=1)
        self.as_written = preprocessing.without_floor_divisions(
            foreign_syntax.in_generic_form(preprocessing.without_locations(text))
        )
        if not text.strip():
            raise InputError(f"{self.shown} is empty")
        self.text = self.as_written
        self.module = self._parsed("parsed", self.text)
        if pipeline is not None:
            with about("the pipeline"):
                self.text = self._transform("pipeline", pipeline)
        self.has_schedule = self._holds_a_schedule and not user_pipeline.applies_schedule(pipeline)
        if self.has_schedule and follows_schedule:
            with about(_ABOUT_THE_SCHEDULE):
                self._transform("schedule", user_pipeline.SCHEDULE)
        # The first op on each line, which passes will soon have generalised and fused.
        self.op_names = {ir.line_of(op): ir.name_of(op) for op in [*self.module.walk()][::-1]}

    def _parsed(self, stage: str, text: str) -> Operation:
        if "tensor.pad" in text:
            text = preprocessing.with_unfoldable_pads(self.tools.optimise(None, text, []))
        module = ir.parse(self.tools.optimise(stage, text, TO_SCF), self.shown)
        names = (ir.get(op, "sym_name") for op in ir.find(module, "transform.named_sequence"))
        self._holds_a_schedule = "__transform_main" in names
        for op in module.walk():
            if ir.get(op, "spirv.entry_point_abi") == "":  # xDSL would print it without brackets.
                del op.attributes["spirv.entry_point_abi"]
        return _payload_of(module)

    def _transform(self, stage: str, pipeline: str) -> str:
        """Run some of the user's passes, take their result as the module, and return its text."""
        text = preprocessing.without_floor_divisions(
            self.tools.users_passes(stage, self.text, pipeline)
        )
        before, self.module = self.module, self._parsed(f"{stage}-parsed", text)
        destinations.carry_over(before, self.module)
        return text

    def report(self, percent: int, stage: str) -> None:
        """Show how far the compilation of this file has come."""
        self.progress.show(percent, 100, f"{stage} {self.file_name}")

    def run_mlir_opt(self, text: str, passes: Sequence[str]) -> Operation:
        """Return the module that some of MLIR's passes make of a text."""
        return ir.parse(self.tools.optimise(None, text, passes), self.shown)

    def require_llvm(self, text: str, reason: str) -> None:
        """Refuse the first op in a text that the CPU cannot run as it is."""
        for op in ir.parse(text, self.shown).walk() if _NOT_LLVM.search(text) else ():
            is_cast = ir.name_of(op) == "builtin.unrealized_conversion_cast"  # Never the cause.
            if not (is_cast or ir.name_of(op).startswith(_RUNNABLE)):
                raise ir.refusal(op, reason)


def _payload_of(module: Operation) -> Operation:
    """Return the module without its transform schedule, and without modules that only wrap it."""
    for op in reversed(list(module.walk())):
        is_empty = ir.name_of(op) == "builtin.module" and not ir.children_of(op)
        if op.parent and (is_empty or ir.name_of(op) == "transform.named_sequence"):
            Rewriter.erase_op(op)
    module.attributes.pop("transform.with_named_sequence", None)
    while [*map(ir.name_of, ir.children_of(module))] == ["builtin.module"]:
        [module] = ir.children_of(module)
        ir.detach(module)
    return module
