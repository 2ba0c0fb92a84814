"""The stages from a file's text to an `Executable`."""

import contextlib
from collections.abc import Sequence

import numpy as np
from xdsl.dialects.builtin import ModuleOp, StringAttr, UnitAttr
from xdsl.ir import Operation

from vkrun.base.errors import InputError
from vkrun.compilers.mlir import ir, serialise
from vkrun.compilers.mlir.codegen import converter
from vkrun.compilers.mlir.frontend import carrying, cleanups, launches, signature, tensors
from vkrun.compilers.mlir.frontend.source import FOLD, Source
from vkrun.compilers.mlir.partition import host
from vkrun.compilers.mlir.partition.dispatches import Partitioner
from vkrun.compilers.mlir.target import CompileTarget
from vkrun.executable import Executable

_BUFFERISE = [
    "inline{default-pipeline=cse}",
    "symbol-dce",
    "convert-elementwise-to-linalg",
    "convert-tensor-to-linalg",
    "linalg-generalize-named-ops",
    "resolve-ranked-shaped-type-result-dims",
    "linalg-fuse-elementwise-ops",
    FOLD,
    "eliminate-empty-tensors",
    "one-shot-bufferize{bufferize-function-boundaries"
    " function-boundary-type-conversion=identity-layout-map}",
    FOLD,
    "cse",
    FOLD,
    "linalg-generalize-named-ops",
    "scf-forall-to-parallel",
    "lower-affine",
]
_TO_SPIRV = ["arith-expand", "cse", "gpu.module(convert-math-to-spirv)", "convert-gpu-to-spirv"]


class Compiler:
    """Compiles one file for one target."""

    def __init__(self, source: Source) -> None:
        self.source, self.tools, self.module = source, source.tools, source.module

    def compile(self, target: CompileTarget, entry: str | None) -> Executable:
        converter.check_vectors(self.module)
        with np.errstate(all="ignore"):  # A constant may overflow to infinity.
            main = signature.host_main(self.module)
            if main is not None and entry in (None, "main"):
                return self._host_program(target, main)
            return self._function(target, entry)

    def _function(self, target: CompileTarget, entry: str | None) -> Executable:
        names = self.source.names_of(entry)
        if any(ir.name_of(op).startswith("linalg.") for op in self.module.walk()):
            # Generalising also folds and deletes ops, so it runs only on files that need it.
            text = ir.to_text(self.source.decomposed(self.module))
            self.module = self.source.run("generalised", text, ["linalg-generalize-named-ops"])
            tensors.allow_fusing_in_contractions(self.module)
        function = signature.choose_entry(self.module, entry, self.tools.shown)
        launches.refuse_ids_outside_launches(function)
        types = [*ir.get(function, "function_type").inputs]
        if ir.name_of(function) == "func.func":
            inputs = names.copy()
            types += tensors.targets_of_results(function, names)[1]
            function = self._bufferise(function, inputs)
        arguments = signature.describe(function, names, types)
        partitioner = Partitioner(target, function, names)
        if ir.name_of(function) == "func.func":
            partitioner.add_block(ir.body_of(function))
        else:
            partitioner.add_kernel(function, launches.local_size_of(function, self.module))
        codes, warnings = self._to_spirv([partitioner])
        apart = [[*pair] for pair in sorted(partitioner.fused_apart)]
        return Executable(partitioner.name, arguments, codes, partitioner.steps, warnings, apart)

    def _bufferise(self, function: Operation, names: list[str]) -> Operation:
        """Tensors are updated in place if MLIR finds a way, and are otherwise copied."""
        name = ir.get(function, "sym_name")
        tensors.check_dialects(function)
        for op in ir.find(self.module, "func.func"):
            op.properties["sym_visibility"] = StringAttr("private")
        tensors.read_only_inputs(self.module)
        if (
            ir.find(self.module, "scf.for", "scf.while", "scf.if", "scf.index_switch")
            or len(ir.get(function, "function_type").outputs) > 1
        ):
            with contextlib.suppress(InputError):
                in_place = self._bufferised(self.module.clone(), name, names.copy(), copying=False)
                if not cleanups.carries_memrefs(in_place):
                    return in_place
            return self._bufferised(self.module, name, names, copying=True)
        return self._bufferised(self.module, name, names, copying=False)

    def _bufferised(
        self, module: Operation, name: str, names: list[str], copying: bool
    ) -> Operation:
        function = signature.choose_entry(module, name, self.tools.shown)
        targets = tensors.results_to_arguments(function, names, copies_first=copying)
        carrying.through_memory(module) if copying else tensors.carry_in_place(module)
        module = self.source.run("bufferised", ir.to_text(module), _BUFFERISE)
        function = signature.choose_entry(module, name, self.tools.shown)
        cleanups.clean(function)
        tensors.copy_strays(function, targets)
        return function

    def _host_program(self, target: CompileTarget, main: Operation) -> Executable:
        [result] = [*map(str, ir.get(main, "function_type").outputs)] or ["void"]
        module = self.source.run("outlined", ir.to_text(self.module), host.OUTLINE)
        found = launches.find_launches(module)
        codes, warnings = self._to_spirv([host.plan(target, kernel) for kernel in found])
        host.rewrite(module, found, codes)
        text = self.tools.optimise("host", ir.to_text(module), host.TO_LLVM)
        return Executable("main", [], codes, [], warnings, [], text, result)

    def _to_spirv(self, partitioners: Sequence[Partitioner]) -> tuple[list[bytes], list[str]]:
        """The modules, and the warnings of their kernels."""
        modules: list[Operation] = []
        for partitioner in partitioners:
            modules += partitioner.finish(len(modules))
        text = ir.to_text(ModuleOp(modules, {"gpu.container_module": UnitAttr()}))
        self.tools.dump("legalised.mlir", text)
        serialised, codes = self.tools.serialise(text, _TO_SPIRV, serialise.with_line_marks), []
        kernels = [c for each in partitioners for c in each.kernels]
        for number, c in enumerate(kernels):
            name, members = f"kernel{number}", [each.name for each in c.interface.push_constants]
            modes = c.target.float_modes if c.has_exact_floats else ()
            needs = members, c.interface.capabilities, modes
            codes.append(serialise.complete(serialised[name], self.source.file_name, *needs))
            self.tools.validate(name, codes[-1])
        return codes, [*dict.fromkeys(text for c in kernels for text in c.indices.warnings[:1])]
