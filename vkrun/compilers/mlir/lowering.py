"""The stages after the passes: from bufferised IR to the kernels and steps of an `Executable`."""

import dataclasses
from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Operation

from vkrun.base.errors import InputError, UnsupportedError
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.analysis import destinations
from vkrun.compilers.mlir.analysis.signature import EntrySignature, describe
from vkrun.compilers.mlir.codegen import converter, serialiser
from vkrun.compilers.mlir.host import program, sites
from vkrun.compilers.mlir.ir import launches
from vkrun.compilers.mlir.partition.partitioner import Partitioner
from vkrun.compilers.mlir.precompiled import Kernels
from vkrun.compilers.mlir.source import Source
from vkrun.compilers.mlir.target import CompileTarget
from vkrun.compilers.options import Options
from vkrun.executable.encoding import encode
from vkrun.executable.function import Executable, Part, Result, Signature, features_of
from vkrun.executable.programs import HostCall, HostProgram
from vkrun.executable.steps import Allocate, Dispatch, Fail, HostStep, If, Loop, steps_in

_TO_SPIRV = ["arith-expand", "cse", "gpu.module(convert-math-to-spirv)", "convert-gpu-to-spirv"]


def lower_function(
    source: Source,
    function: Operation,
    signature: EntrySignature,
    target: CompileTarget,
    options: Options,
    precompiled: Kernels,
) -> Executable:
    """Return the `Executable` of a bufferised `func.func`, or of a `gpu.func` on its own."""
    arguments = describe(function, signature.names, signature.types)
    spare = function.clone() if options.makes_assumptions else None
    partitioner = _partitioned(source, function, signature, target, options, precompiled)
    results = _with_sizes(signature, partitioner)
    [executable] = _executables(source, [partitioner])
    pairs = [x for x in executable.no_alias_pairs if not any(arguments[n].is_tensor for n in x)]
    executable = executable._replace(signature=Signature(arguments, results), no_alias_pairs=pairs)
    checks = (y for x in steps_in(executable.steps) for y in getattr(x, "limits", [x]))
    if spare is None or not (pairs or any(getattr(x, "is_assumption", False) for x in checks)):
        return executable
    ir.insert_before(function, spare)
    options = dataclasses.replace(
        options, fuses_arguments=False, makes_assumptions=False, schedule_indices=()
    )
    try:
        second = _partitioned(source, spare, signature, target, options, precompiled)
        return _with_fallback(executable, *_executables(source, [second]))
    except (InputError, UnsupportedError) as error:
        return executable._replace(
            fallback_steps=[Fail(str(error), isinstance(error, UnsupportedError))]
        )


def _with_fallback(main: Executable, other: Executable) -> Executable:
    """Return `main` with the steps of `other` as its fallback. Equal modules are shared."""
    modules, schedules = [*main.modules], [*main.schedules]
    for code, (schedule, _) in zip(other.modules, other.schedules, strict=True):
        if code not in modules:
            modules.append(code)
            schedules.append((schedule, 1))

    def buffer(number: int) -> int:
        return number + (number >= len(main.signature.arguments)) * (1 << 20)

    def renumbered(step: HostStep) -> HostStep:
        match step:
            case Allocate():
                return step._replace(buffer=buffer(step.buffer))
            case Dispatch():
                module = modules.index(other.modules[step.module])
                return step._replace(module=module, buffers=[*map(buffer, step.buffers)])
            case Loop():
                return step._replace(steps=[*map(renumbered, step.steps)])
            case If(condition, then, otherwise):
                return If(condition, [*map(renumbered, then)], [*map(renumbered, otherwise)])
        return step

    moved = [
        x._replace(parts=[Part(buffer(n), size) for n, size in x.parts]) for x in other.globals
    ]
    return main._replace(
        modules=modules,
        schedules=schedules,
        globals=[*main.globals, *moved],
        fallback_steps=[*map(renumbered, other.steps)],
        features=features_of(modules),
    )


def _partitioned(
    source: Source,
    function: Operation,
    signature: EntrySignature,
    target: CompileTarget,
    options: Options,
    precompiled: Kernels,
) -> Partitioner:
    partitioner = Partitioner(target, options, function, signature.names, precompiled)
    last = max(map(ir.line_of, ir.children_of(function))) + 1
    partitioner.on_dispatch = lambda op: source.report(30 + 50 * ir.line_of(op) // last, "lowering")
    if ir.name_of(function) == "func.func":
        partitioner.add_function()
    else:
        partitioner.add_kernel(launches.local_size_of(function))
    return partitioner


def lower_host_program(
    source: Source,
    module: Operation,
    result: str,
    target: CompileTarget,
    options: Options,
    precompiled: Kernels,
) -> HostProgram:
    """Compile a bufferised program. `result` is the type that `@main` gives."""
    found, warnings = sites.plan(module, target, options, precompiled)
    parts = _executables(source, [site.partitioner for site in found])
    calls = [
        HostCall(
            part._replace(signature=Signature(site.arguments)),
            f"{ir.where(site.op)}: {ir.name_of(site.op)}" if site.is_optional else None,
            not site.is_asynchronous,
            options.subgroup_size,
        )
        for site, part in zip(found, parts, strict=True)
    ]
    return HostProgram(
        program.to_llvm(source, module, found, [*map(encode, calls)]),
        result,
        modules=[code for part in parts for code in part.modules],
        warnings=warnings,
        notes=[text for part in parts for text in part.notes],
    )


def _executables(source: Source, partitioners: Sequence[Partitioner]) -> list[Executable]:
    """Return an `Executable` without arguments for each. They go through MLIR's tools together."""
    modules: list[Operation] = []
    for partitioner in partitioners:
        modules += partitioner.finish(len(modules))
    source.report(80, "serialising")
    text = ir.to_text(ModuleOp(modules, {"gpu.container_module": UnitAttr()}))
    source.tools.dump("legalised.mlir", text)
    serialised = source.tools.serialise(text, _TO_SPIRV, serialiser.with_line_marks)
    names = (f"kernel{number}" for number in range(len(modules)))

    def code_of(kernel: converter.Converter | bytes) -> bytes:
        if isinstance(kernel, bytes):
            return kernel
        code = serialiser.complete(serialised[name := next(names)], source.file_name, kernel)
        source.tools.validate(name, code)
        return code

    def executable_of(each: Partitioner) -> Executable:
        interfaces = [c.interface for c in each.kernels if not isinstance(c, bytes)]
        sizes = [x.emulated_lanes or x.required_lanes or 0 for x in interfaces]
        return Executable(
            each.name,
            modules=(codes := [*map(code_of, each.kernels)]),
            features=features_of(codes),
            steps=each.steps,
            notes=[*dict.fromkeys(text for x in interfaces for text in x.notes)],
            globals=each.globals,
            no_alias_pairs=sorted(each.fused_apart),
            subgroup_size=max(sizes, default=0) or None,
            schedules=[each.schedules.get(n, ("", 1)) for n in range(len(each.kernels))],
        )

    return [*map(executable_of, partitioners)]


def _with_sizes(signature: EntrySignature, partitioner: Partitioner) -> list[Result]:
    """Give each trailing result the expressions of its dynamic sizes."""
    function, types = partitioner.function, signature.types
    sizes = (
        partitioner.on_host(function, value) if partitioner.is_on_host(value) else None
        for value in destinations.returned_sizes(function)
    )
    return [
        each
        if each.is_in_place
        else each._replace(
            sizes=[next(sizes) for x in ir.shape_of(types[each.argument]) if x == ir.DYNAMIC]
        )
        for each in signature.results
    ]
