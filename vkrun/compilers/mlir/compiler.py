"""The stages from a file's text to an `Executable`."""

import contextlib
from collections.abc import Sequence

import numpy as np
from xdsl.dialects.builtin import ModuleOp, StringAttr, UnitAttr
from xdsl.ir import Attribute, Operation

from vkrun.base.errors import InputError
from vkrun.base.progress import Progress
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen import converter, serialiser
from vkrun.compilers.mlir.frontend import (
    carrying,
    cleanups,
    composites,
    destinations,
    doubles_as_singles,
    initialisation,
    lowered,
    recomputing,
    results,
    signature,
    tensors,
)
from vkrun.compilers.mlir.frontend.source import FOLD, Source
from vkrun.compilers.mlir.ir import launches
from vkrun.compilers.mlir.partition import host, sites
from vkrun.compilers.mlir.partition.partitioner import Partitioner
from vkrun.compilers.mlir.target import CompileTarget
from vkrun.executable import Executable, HostCall, Result, encode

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
        self._lowered: lowered.Kernels = {}
        self._progress = Progress(delay=1)

    def _report(self, percent: int, stage: str) -> None:
        self._progress.show(percent, 100, f"{stage} {self.source.file_name}")

    def compile(self, target: CompileTarget, entry: str | None) -> Executable:
        converter.check_vectors(self.module)
        main = signature.host_main(self.module) if entry in (None, "main") else None
        if main and ir.name_of(main) == "llvm.func":
            return host.already_lowered(self.source, main)
        self._lowered = lowered.find(self.source)
        with self._progress, np.errstate(all="ignore"):  # A constant may overflow to infinity.
            if main:
                return self._host_program(target, main)
            if self._lowered and not signature.has_function(self.module, entry):
                name, code = lowered.choose(self._lowered, entry, self.tools.shown)
                return Executable(name, modules=[code], is_spirv=True)
            return self._function(target, entry)

    def _function(self, target: CompileTarget, entry: str | None) -> Executable:
        names = self.source.names_of(entry)
        destinations.mark(self.module)
        warnings = initialisation.zero_unwritten(self.module)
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
        arguments = signature.describe(function, names, types)
        with doubles_as_singles.where_needed(function, target):
            partitioner = self._partitioned(target, function, names)
            outputs = _with_sizes(outputs, types, partitioner)
        [executable] = self._executables([partitioner])
        return executable._replace(arguments=arguments, results=outputs, warnings=warnings)

    def _partitioned(
        self, target: CompileTarget, function: Operation, names: list[str]
    ) -> Partitioner:
        partitioner = Partitioner(target, function, names, self._lowered)
        last = max(map(ir.line_of, ir.children_of(function))) + 1
        partitioner.on_dispatch = lambda op: self._report(
            30 + 50 * ir.line_of(op) // last, "lowering"
        )
        if ir.name_of(function) == "func.func":
            partitioner.add_function()
        else:
            partitioner.add_kernel(launches.local_size_of(function, self.module))
        return partitioner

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
                if not cleanups.carries_memrefs(in_place):
                    return in_place
            return self._bufferised(self.module, name, copying=True)
        return self._bufferised(self.module, name, copying=False)

    def _bufferised(self, module: Operation, name: str, copying: bool) -> Operation:
        function = signature.choose_entry(module, name, self.tools.shown)
        first_result = len(ir.body_of(function).args)
        targets = results.to_arguments(function, copies_first=copying)
        carrying.through_memory(module) if copying else tensors.carry_in_place(module)
        for each in ir.find(module, "func.func"):
            recomputing.steer(each)
        self._report(20, "fusing")
        module = self.source.run("bufferised", ir.to_text(module), _BUFFERISE)
        function = signature.choose_entry(module, name, self.tools.shown)
        cleanups.clean(function)
        results.copy_strays(function, targets)
        results.build_in_place(function, [each for each in targets if each >= first_result])
        return function

    def _host_program(self, target: CompileTarget, main: Operation) -> Executable:
        [result] = [*map(str, ir.get(main, "function_type").outputs)] or ["void"]
        initialisation.zero_unwritten_tensors(self.module)
        module = host.on_memrefs(self.source, composites.split(self.source, not target.is_cpu))
        found, warnings = sites.plan(module, target, self._lowered)
        parts = self._executables([site.partitioner for site in found])
        calls = [
            HostCall(
                part._replace(arguments=site.arguments),
                f"{ir.where(site.op)}: {ir.name_of(site.op)}" if site.is_optional else None,
                not site.is_asynchronous,
                target.wanted_subgroup_size,
            )
            for site, part in zip(found, parts, strict=True)
        ]
        return Executable(
            "main",
            modules=[code for part in parts for code in part.modules],
            warnings=warnings,
            notes=[text for part in parts for text in part.notes],
            host=host.to_llvm(self.source, module, found, [*map(encode, calls)]),
            host_result=result,
        )

    def _executables(self, partitioners: Sequence[Partitioner]) -> list[Executable]:
        """They go through MLIR's tools together. Their arguments are left to the caller."""
        modules: list[Operation] = []
        for partitioner in partitioners:
            modules += partitioner.finish(len(modules))
        self._report(80, "serialising")
        text = ir.to_text(ModuleOp(modules, {"gpu.container_module": UnitAttr()}))
        self.tools.dump("legalised.mlir", text)
        serialised = self.tools.serialise(text, _TO_SPIRV, serialiser.with_line_marks)
        names = (f"kernel{number}" for number in range(len(modules)))

        def code_of(kernel: converter.Converter | bytes) -> bytes:
            if isinstance(kernel, bytes):
                return kernel
            code = serialiser.complete(
                serialised[name := next(names)], self.source.file_name, kernel
            )
            self.tools.validate(name, code)
            return code

        def executable_of(each: Partitioner) -> Executable:
            interfaces = [c.interface for c in each.kernels if not isinstance(c, bytes)]
            sizes = [x.emulated_lanes or x.required_lanes or 0 for x in interfaces]
            return Executable(
                each.name,
                modules=[*map(code_of, each.kernels)],
                steps=each.steps,
                notes=[*dict.fromkeys(text for x in interfaces for text in x.notes)],
                fused_apart=[[*pair] for pair in sorted(each.fused_apart)],
                subgroup_size=max(sizes, default=0) or None,
                schedules=[each.schedules.get(n, ["", 1]) for n in range(len(each.kernels))],
            )

        return [*map(executable_of, partitioners)]


def _with_sizes(
    outputs: Sequence[Result], types: Sequence[Attribute], partitioner: Partitioner
) -> list[Result]:
    """Give each trailing result the expressions of its dynamic sizes."""
    function = partitioner.function
    sizes = (
        partitioner.on_host(function, value) if partitioner.is_on_host(value) else None
        for value in results.returned_sizes(function)
    )
    return [
        each
        if each.is_in_place
        else each._replace(
            sizes=[next(sizes) for x in ir.shape_of(types[each.argument]) if x == ir.DYNAMIC]
        )
        for each in outputs
    ]
