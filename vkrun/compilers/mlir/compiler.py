"""Compiling a parsed file: choose its pipeline, run the passes, and lower what they leave."""

import numpy as np
from xdsl.ir import Operation

from vkrun.compilers.mlir import ir, lowering, precompiled
from vkrun.compilers.mlir.analysis import signature
from vkrun.compilers.mlir.codegen import converter
from vkrun.compilers.mlir.host import program
from vkrun.compilers.mlir.passes import pipelines
from vkrun.compilers.mlir.passes.manager import CompilationUnit, Pipeline, run_passes
from vkrun.compilers.mlir.passes.precision import f64_demotion
from vkrun.compilers.mlir.source import Source
from vkrun.compilers.mlir.target import CompileTarget
from vkrun.compilers.options import Options
from vkrun.executable.function import Executable
from vkrun.executable.programs import Compiled, SpirvModule


def compile_source(source: Source, target: CompileTarget, options: Options) -> Compiled:
    """Compile the file's host program, or else its entry point, which may be SPIR-V already."""
    converter.check_vectors(source.module)
    main = signature.host_main(source.module) if options.entry in (None, "main") else None
    if main and ir.name_of(main) == "llvm.func":
        return program.already_lowered(source, main)
    kernels = precompiled.find(source)
    if kernels and not main and not signature.has_function(source.module, options.entry):
        _, code = precompiled.choose(kernels, options.entry, source.shown)
        return SpirvModule(code)
    unit = CompilationUnit(source, target, options)
    with source.progress, np.errstate(all="ignore"):  # A constant may overflow to infinity.
        source.report(20, "optimising")
        if not main:
            return _compile_function(unit, kernels)
        [result] = [*map(str, ir.get(main, "function_type").outputs)] or ["void"]
        run_passes(pipelines.passes_of(Pipeline.HOST), unit)
        return program.lower(source, unit.module, result, target, options, kernels)


def run_device_passes(unit: CompilationUnit) -> Operation:
    """Run the passes of a kernel or of a function, and return the entry point that they leave."""
    if ir.name_of(unit.entry_point()) == "gpu.func":
        run_passes(pipelines.passes_of(Pipeline.KERNEL), unit)
    else:
        pipelines.run_function_pipeline(unit)
    return unit.entry_point()


def _compile_function(unit: CompilationUnit, kernels: precompiled.Kernels) -> Executable:
    function = run_device_passes(unit)
    with f64_demotion.suggesting_fast_math(function, unit.target):
        executable = lowering.lower_function(
            unit.source, function, unit.signature, unit.target, unit.options, kernels
        )
    return executable._replace(warnings=unit.warnings)
