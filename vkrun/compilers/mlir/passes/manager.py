"""The two kinds of pass, what they work on, and running a list of them."""

import dataclasses
import enum
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from xdsl.ir import Operation

from vkrun.base.errors import InputError
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.analysis.signature import EntrySignature, choose_entry
from vkrun.compilers.mlir.source import Source
from vkrun.compilers.mlir.target import CompileTarget
from vkrun.compilers.mlir.tools import MlirError
from vkrun.compilers.options import Options


class Pipeline(enum.Flag):
    """The pipelines that a pass belongs to. Each is for one kind of entry point."""

    KERNEL = enum.auto()  # A `gpu.func` that is run on its own.
    IN_PLACE = enum.auto()  # A `func.func`, whose tensors are updated in place.
    COPYING = enum.auto()  # The same with copies, where that has raised a `BufferizationError`.
    HOST = enum.auto()  # A program with `@main`.
    REFERENCE = enum.auto()  # A kernel or a function, for the reference on the CPU.


class BufferizationError(InputError):
    """The tensors of a function cannot be given memory as they stand. Copying them may help."""


class CompilationUnit:
    """The module that the passes change, what it is compiled for, and what they find out."""

    signature: EntrySignature  # It is set by the pass `read-signature`.

    def __init__(self, source: Source, target: CompileTarget, options: Options) -> None:
        self.source, self.target, self.options = source, target, options
        self.module = source.module
        self.warnings: list[str] = []

    def entry_point(self) -> Operation:
        """Return the function or the kernel to compile. MLIR's passes replace it by a new op."""
        return choose_entry(self.module, self.options.entry, self.source.shown)


class Pass(NamedTuple):
    """A rewrite or a check of vkrun's own, which works on the unit in place."""

    name: str
    pipelines: Pipeline
    run: Callable[[CompilationUnit], None]


@dataclasses.dataclass(frozen=True)
class MlirPass:
    """Some of MLIR's passes that do one job. Neighbours in a pipeline share one mlir-opt."""

    name: str
    pipelines: Pipeline
    passes: Sequence[str]
    # Most of MLIR's passes also fold and delete ops, so some run only on modules that need them.
    # This is asked before the first of the neighbours has run.
    when: Callable[[Operation], bool] = lambda module: True
    script: str = ""  # The transform sequence, if one of the passes is `transform-interpreter`.
    error: type[InputError] = InputError  # What is raised if one of the passes fails.


def run_passes(passes: Sequence[Pass | MlirPass], unit: CompilationUnit) -> None:
    """Run the passes in order. With `--dump-ir`, write the module after each, under its name."""
    tools = unit.source.tools
    for _, group in itertools.groupby(passes, type):
        neighbours: list[MlirPass] = []
        for each in group:
            if isinstance(each, MlirPass):
                neighbours.append(each)
            else:
                each.run(unit)
                if tools.is_dumping:
                    tools.dump(f"{each.name}.mlir", ir.to_text(unit.module))
        # A dump has a run of its own, so that asking for dumps cannot change what is compiled.
        for count, last in enumerate(neighbours if tools.is_dumping else (), 1):
            tools.dump(f"{last.name}.mlir", ir.to_text(_module_after(neighbours[:count], unit)))
        unit.module = _module_after(neighbours, unit)


def _module_after(passes: Sequence[MlirPass], unit: CompilationUnit) -> Operation:
    """Return the unit's module after those of the passes that it needs, from one mlir-opt."""
    needed = [each for each in passes if each.when(unit.module)]
    if not needed:
        return unit.module
    text, script = ir.to_text(unit.module), "".join(each.script for each in needed)
    if script:
        text = f"module attributes {{transform.with_named_sequence}} {{{text}{script}}}"
    try:
        module = unit.source.run_mlir_opt(text, [x for each in needed for x in each.passes])
    except MlirError as error:
        for each in needed:
            if any(x.partition("{")[0] == error.failed_pass for x in each.passes):
                raise each.error(str(error)) from None
        raise
    if script:
        module, _ = ir.children_of(module)
        ir.detach(module)
    return module
