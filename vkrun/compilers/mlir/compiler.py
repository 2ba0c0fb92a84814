"""The stages from a file's text to an `Executable`."""

import contextlib

import numpy as np
from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Operation

from vkrun.base.errors import InputError
from vkrun.compilers.mlir import ir, lowering, precompiled
from vkrun.compilers.mlir.analysis import destinations, signature
from vkrun.compilers.mlir.codegen import converter
from vkrun.compilers.mlir.host import program
from vkrun.compilers.mlir.ir import launches
from vkrun.compilers.mlir.passes.bufferization import (
    memref_simplification,
    out_params,
    tensor_spills,
    tensors,
)
from vkrun.compilers.mlir.passes.decomposition import composites
from vkrun.compilers.mlir.passes.fusion import rematerialization
from vkrun.compilers.mlir.passes.precision import f64_demotion
from vkrun.compilers.mlir.passes.safety import zero_fill
from vkrun.compilers.mlir.source import FOLD, Source
from vkrun.compilers.mlir.target import CompileTarget
from vkrun.compilers.options import Options
from vkrun.executable.function import Executable
from vkrun.executable.programs import Compiled, HostProgram, SpirvModule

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
_HOST = [
    "convert-elementwise-to-linalg",
    "convert-tensor-to-linalg",
    "one-shot-bufferize{bufferize-function-boundaries allow-return-allocs-from-loops"
    " function-boundary-type-conversion=identity-layout-map}",
    "convert-bufferization-to-memref",
    FOLD,
    "cse",
]
_GENERALISE = ["linalg-generalize-named-ops", "scf-forall-to-parallel", "lower-affine", FOLD]


def on_memrefs(source: Source, module: Operation) -> Operation:
    has_tensors = any(ir.is_tensor(x) for op in module.walk() for x in (*op.results, *op.operands))
    for function in ir.find(module, "func.func"):
        tensors.check_dialects(function)
    passes = [*_HOST * has_tensors, *_GENERALISE]
    module = source.run("bufferised", ir.to_text(module), passes)
    tensors.allow_fusing_in_contractions(module)
    return module


class Compiler:
    """Compiles one file for one target."""

    def __init__(self, source: Source) -> None:
        self.source, self.tools, self.module = source, source.tools, source.module
        self._lowered: precompiled.Kernels = {}

    def compile(self, target: CompileTarget, options: Options) -> Compiled:
        entry = options.entry
        converter.check_vectors(self.module)
        main = signature.host_main(self.module) if entry in (None, "main") else None
        if main and ir.name_of(main) == "llvm.func":
            return program.already_lowered(self.source, main)
        self._lowered = precompiled.find(self.source)
        with (
            self.source.progress,
            np.errstate(all="ignore"),
        ):  # A constant may overflow.
            if main:
                return self._host_program(target, options, main)
            if self._lowered and not signature.has_function(self.module, entry):
                _, code = precompiled.choose(self._lowered, entry, self.tools.shown)
                return SpirvModule(code)
            return self._function(target, options)

    def _function(self, target: CompileTarget, options: Options) -> Executable:
        entry = options.entry
        names = self.source.names_of(entry)
        destinations.mark(self.module)
        warnings = zero_fill.zero_unwritten(self.module)
        self.module = composites.split(self.source, not target.is_cpu)
        if any(ir.name_of(op).startswith("linalg.") for op in self.module.walk()):
            # Generalising also folds and deletes ops, so it runs only on files that need it.
            text = ir.to_text(self.module)
            self.module = self.source.run("generalised", text, ["linalg-generalize-named-ops"])
            tensors.allow_fusing_in_contractions(self.module)
        function = signature.choose_entry(self.module, entry, self.tools.shown)
        launches.refuse_ids_outside_launches(function)
        types = [*ir.get(function, "function_type").inputs]
        outputs = destinations.results_of(function)
        if ir.name_of(function) == "func.func":
            trailing = destinations.trailing_arguments(function)
            names, types = [*names, *trailing], [*types, *trailing.values()]
            function = self._bufferise(function)
        described = signature.EntrySignature(names, types, outputs)
        with f64_demotion.where_needed(function, target, options):
            executable = lowering.lower_function(
                self.source, function, described, target, options, self._lowered
            )
        return executable._replace(warnings=warnings)

    def _bufferise(self, function: Operation) -> Operation:
        """Tensors are updated in place if MLIR finds a way, and are otherwise copied."""
        name = ir.get(function, "sym_name")
        tensors.check_dialects(function)
        kernels = ir.find(self.module, "gpu.func")
        needed = {op for root in (function, *kernels) for op in ir.reached(root)}
        for op in ir.find(self.module, "func.func"):
            if op not in needed and op.parent_op() is self.module:
                ir.detach(op)  # It may call the entry point, whose signature is about to change.
            op.properties["sym_visibility"] = StringAttr("private")
        tensors.read_only_inputs(self.module)
        if (
            ir.find(self.module, "scf.for", "scf.while", "scf.if", "scf.index_switch")
            or len(ir.get(function, "function_type").outputs) > 1
        ):
            with contextlib.suppress(InputError):
                in_place = self._bufferised(self.module.clone(), name, copying=False)
                if not memref_simplification.carries_memrefs(in_place):
                    return in_place
            return self._bufferised(self.module, name, copying=True)
        return self._bufferised(self.module, name, copying=False)

    def _bufferised(self, module: Operation, name: str, copying: bool) -> Operation:
        function = signature.choose_entry(module, name, self.tools.shown)
        first_result = len(ir.body_of(function).args)
        targets = out_params.to_arguments(function, copies_first=copying)
        tensor_spills.through_memory(module) if copying else tensors.carry_in_place(module)
        for each in ir.find(module, "func.func"):
            rematerialization.steer(each)
        self.source.report(20, "fusing")
        module = self.source.run("bufferised", ir.to_text(module), _BUFFERISE)
        function = signature.choose_entry(module, name, self.tools.shown)
        memref_simplification.simplify_function(function)
        out_params.copy_strays(function, targets)
        out_params.build_in_place(function, [each for each in targets if each >= first_result])
        return function

    def _host_program(
        self, target: CompileTarget, options: Options, main: Operation
    ) -> HostProgram:
        [result] = [*map(str, ir.get(main, "function_type").outputs)] or ["void"]
        zero_fill.zero_unwritten_tensors(self.module)
        module = on_memrefs(self.source, composites.split(self.source, not target.is_cpu))
        return lowering.lower_host_program(
            self.source, module, result, target, options, self._lowered
        )
