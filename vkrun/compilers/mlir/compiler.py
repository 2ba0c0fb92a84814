"""The stages from a file's text to an `Executable`."""

import os
from collections.abc import Sequence

import numpy as np
from xdsl.dialects.builtin import ModuleOp, StringAttr, UnitAttr
from xdsl.ir import Operation

from vkrun.base import files
from vkrun.base.errors import InputError
from vkrun.compilers.mlir import ir, serialise
from vkrun.compilers.mlir.codegen import converter, launches
from vkrun.compilers.mlir.frontend import signature, tensors
from vkrun.compilers.mlir.partition import host
from vkrun.compilers.mlir.partition.dispatches import Partitioner
from vkrun.compilers.mlir.target import CompileTarget
from vkrun.compilers.mlir.tools import Tools
from vkrun.executable import Executable

_PARSE = ["lift-cf-to-scf", "lower-affine"]
_BUFFERISE = [
    "inline",
    "symbol-dce",
    "convert-elementwise-to-linalg",
    "convert-tensor-to-linalg",
    "linalg-generalize-named-ops",
    "resolve-ranked-shaped-type-result-dims",
    "linalg-fuse-elementwise-ops",
    "canonicalize",
    "eliminate-empty-tensors",
    "one-shot-bufferize{bufferize-function-boundaries"
    " function-boundary-type-conversion=identity-layout-map}",
    "canonicalize",
    "cse",
    "canonicalize",
    "linalg-generalize-named-ops",
    "scf-forall-to-parallel",
    "lower-affine",
]
_TO_SPIRV = ["arith-expand", "cse", "gpu.module(convert-math-to-spirv)", "convert-gpu-to-spirv"]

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


class Compiler:
    """Compiles one file. It is parsed at once, and the other stages run in `compile`."""

    def __init__(self, path: files.Path, source: str, dump_folder: files.Path | None) -> None:
        self.source = source
        self.file_name = files.shown(os.path.basename(path))
        self.tools = Tools(path, dump_folder)
        # Generalising also folds and deletes ops, so it runs only on files that need it.
        passes = _PARSE + ["linalg-generalize-named-ops"] * ("linalg." in source)
        self.module = self._run("parsed", ir.without_locations(source), passes)

    def is_host_program(self) -> bool:
        return signature.host_main(self.module) is not None

    def compile(self, target: CompileTarget, entry: str | None) -> Executable:
        converter.check_vectors(self.module)
        try:
            with np.errstate(all="ignore"):  # A constant may overflow to infinity.
                main = signature.host_main(self.module)
                if main is not None and entry in (None, "main"):
                    return self._host_program(target, main)
                return self._function(target, entry)
        except RecursionError:
            raise InputError(f"{self.tools.shown} nests its ops or its calls too deeply") from None

    def _function(self, target: CompileTarget, entry: str | None) -> Executable:
        function = signature.choose_entry(self.module, entry, self.tools.shown)
        names = signature.names_of(function, self.source)
        written = function  # Bufferisation hides which arguments were tensors.
        if ir.name_of(function) == "func.func":
            function = self._bufferise(function, names)
        arguments = signature.describe(function, names, tensors.positions(written))
        partitioner = Partitioner(target, function, names)
        if ir.name_of(function) == "func.func":
            partitioner.add_block(ir.body_of(function))
        else:
            partitioner.add_kernel(function, self._local_size(function))
        return Executable(
            partitioner.name, arguments, self._to_spirv([partitioner]), partitioner.steps
        )

    def _local_size(self, function: Operation) -> Sequence[int]:
        if size := launches.declared_size(function):
            return size
        launched = [x.local_size for x in host.find_launches(self.module) if x.function is function]
        if len(launched) != 1:
            example = "attributes {known_block_size = array<i32: 64, 1, 1>}"
            raise ir.refusal(function, f"it needs a workgroup size, such as `{example}`")
        return launched[0]

    def _bufferise(self, function: Operation, names: list[str]) -> Operation:
        name = ir.get(function, "sym_name")
        tensors.check_dialects(function)
        for op in ir.body_of(self.module).ops:
            if ir.name_of(op) == "func.func":
                op.properties["sym_visibility"] = StringAttr("private")
        targets = tensors.results_to_arguments(function, names)
        tensors.carry_in_place(self.module)
        tensors.read_only_inputs(self.module)
        text = ir.to_text(self.module)
        if any(ir.name_of(op) in _COMPOSITE for op in self.module.walk()):
            text = f"module attributes {{transform.with_named_sequence}} {{{text}{_DECOMPOSE}}}"
            decomposed, _ = ir.body_of(self._run("decomposed", text, ["transform-interpreter"])).ops
            text = ir.to_text(decomposed)
        function = signature.choose_entry(self._run("bufferised", text, _BUFFERISE), name, "")
        tensors.copy_strays(function, targets)
        return function

    def _host_program(self, target: CompileTarget, main: Operation) -> Executable:
        [result] = [*map(str, ir.get(main, "function_type").outputs)] or ["void"]
        module = self._run("outlined", ir.to_text(self.module), host.OUTLINE)
        found = host.find_launches(module)
        codes = self._to_spirv([host.plan(target, kernel) for kernel in found])
        host.rewrite(module, found, codes)
        text = self.tools.optimise("host", ir.to_text(module), host.TO_LLVM)
        return Executable("main", [], codes, [], text, result)

    def _to_spirv(self, partitioners: Sequence[Partitioner]) -> list[bytes]:
        modules: list[Operation] = []
        for partitioner in partitioners:
            modules += partitioner.finish(len(modules))
        text = ir.to_text(ModuleOp(modules, {"gpu.container_module": UnitAttr()}))
        self.tools.dump("legalised.mlir", text)
        serialised, codes = self.tools.serialise(text, _TO_SPIRV), []
        for number, kernel in enumerate(c.interface for each in partitioners for c in each.kernels):
            name, members = f"kernel{number}", [each.name for each in kernel.push_constants]
            codes.append(
                serialise.complete(serialised[name], self.file_name, members, kernel.capabilities)
            )
            self.tools.validate(name, codes[-1])
        return codes

    def _run(self, stage: str, text: str, passes: Sequence[str]) -> Operation:
        return ir.parse(self.tools.optimise(stage, text, passes), self.tools.shown)
