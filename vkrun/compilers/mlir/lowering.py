"""The stages after the passes: partitioning, strategies, code generation and serialising."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import Operation

from vkrun.base.errors import InputError, UnsupportedError
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.analysis import destinations
from vkrun.compilers.mlir.analysis.signature import EntrySignature, describe
from vkrun.compilers.mlir.codegen import serialiser
from vkrun.compilers.mlir.codegen.dispatches.host_steps import KernelEntry, ModuleTable
from vkrun.compilers.mlir.dispatch import partitioner, printer
from vkrun.compilers.mlir.dispatch.graph import DispatchGraph
from vkrun.compilers.mlir.dispatch.host_values import HostValues
from vkrun.compilers.mlir.dispatch.regions import scheduled_parts
from vkrun.compilers.mlir.precompiled import Kernels
from vkrun.compilers.mlir.source import Source
from vkrun.compilers.mlir.strategies import merged_dispatches
from vkrun.compilers.mlir.strategies.selection import apply_strategies
from vkrun.compilers.mlir.target import CompileTarget
from vkrun.compilers.options import Options
from vkrun.executable.function import Argument, Executable, Result, Signature, features_of
from vkrun.executable.steps import Fail, dispatches_in


class EmittedFunction(NamedTuple):
    """A function whose kernels are still MLIR's IR."""

    executable: Executable  # It has all but the SPIR-V.
    modules: Sequence[KernelEntry]


def lower_function(
    source: Source,
    function: Operation,
    signature: EntrySignature,
    target: CompileTarget,
    options: Options,
    precompiled: Kernels,
) -> Executable:
    """Return the `Executable` of a bufferised `func.func`, or of a `gpu.func` on its own."""
    arguments = describe(function, signature.names, signature.types, signature.unsigned)
    graph = graph_of(source, function, arguments, target, options, precompiled)
    results = _results_with_sizes(function, signature, graph)
    emitted = emit(source, graph, Signature(arguments, results), target, options, precompiled)
    [executable] = serialise(source, [emitted])
    return executable


def graph_of(
    source: Source,
    function: Operation,
    arguments: Sequence[Argument],
    target: CompileTarget,
    options: Options,
    precompiled: Kernels,
) -> DispatchGraph:
    """Return the graph of a function, with a strategy applied to each of its linalg regions."""
    graph = partitioner.partition(function, arguments, target, options, precompiled)
    if options.dump_ir is not None:
        source.tools.dump("partitioned.txt", printer.to_text(graph))
    graph = apply_strategies(graph, target, options)
    if not options.source_lines:  # The sanitizer tells dispatches apart better than parts of one.
        graph = merged_dispatches.merge(graph, target)
    if options.dump_ir is not None:
        source.tools.dump("scheduled.txt", printer.to_text(graph))
    return graph


def emit(
    source: Source,
    graph: DispatchGraph,
    signature: Signature,
    target: CompileTarget,
    options: Options,
    precompiled: Kernels,
) -> EmittedFunction:
    """Generate the kernels and steps of a graph, and its fallback if a call may need one."""
    last_line = 1 + max((ir.line_of(each.region.op) for each in graph.dispatches), default=0)

    def report(op: Operation) -> None:
        source.report(30 + 50 * ir.line_of(op) // last_line, "lowering")

    table = ModuleTable(target, precompiled, source.op_names, report)
    steps, fallback_steps = table.steps_of(graph.steps, graph, options), None
    widest, safe = graph, _without_assumptions(options)
    assumes = graph.makes_assumptions or any(each.makes_assumptions for each in table.modules)
    if options.makes_assumptions and assumes:
        # Only the regions that assume something change, and only their kernels are emitted again.
        try:
            fallback = apply_strategies(graph, target, safe)
            fallback_steps = table.steps_of(fallback.steps, fallback, safe)
            widest = fallback  # It has all the globals of the first graph, and its steps at load.
        except (InputError, UnsupportedError) as error:  # Only a call that needs them is refused.
            fallback_steps = [Fail(str(error), is_of_device=isinstance(error, UnsupportedError))]
    load_steps = table.steps_of(widest.load_steps, widest, safe)
    kernels = [each.kernel for each in table.modules if not isinstance(each.kernel, bytes)]
    launched = dispatches_in([*steps, *(fallback_steps or ()), *load_steps])
    used = {buffer for each in launched for buffer in each.buffers}
    regions = (each.region for each in table.modules)
    executable = Executable(
        graph.name,
        signature,
        steps=steps,
        fallback_steps=fallback_steps,
        globals=[
            x for x in widest.globals if x.is_mutable or any(y.buffer in used for y in x.parts)
        ],
        load_steps=load_steps,
        no_alias_pairs=graph.no_alias_pairs,
        subgroup_size=max((each.subgroup_size or 0 for each in kernels), default=0) or None,
        notes=[*dict.fromkeys(note for each in kernels for note in each.notes)],
        schedules=["; ".join(str(x.schedule) for x in scheduled_parts(each)) for each in regions],
        candidate_counts=[*graph.candidate_counts.items()],
    )
    return EmittedFunction(executable, table.modules)


def serialise(source: Source, functions: Sequence[EmittedFunction]) -> list[Executable]:
    """Return the whole `Executable` of each function. They go through MLIR's tools together."""
    source.report(80, "serialising")
    kernels = (module.kernel for function in functions for module in function.modules)
    codes = iter(serialiser.serialise([x for x in kernels if not isinstance(x, bytes)], source))
    executables = []
    for executable, modules in functions:
        own = [each.kernel if isinstance(each.kernel, bytes) else next(codes) for each in modules]
        executables.append(executable._replace(modules=own, features=features_of(own)))
    return executables


def _without_assumptions(options: Options) -> Options:
    """Return the options for steps that must be right for every call."""
    return dataclasses.replace(
        options, fuses_arguments=False, makes_assumptions=False, schedule_indices={}
    )


def _results_with_sizes(
    function: Operation, signature: EntrySignature, graph: DispatchGraph
) -> list[Result]:
    """Return the results, with the dynamic sizes of each that has an argument of its own."""
    sizes = map(HostValues(graph.roots).find, destinations.returned_sizes(function))
    results = []
    for result in signature.results:
        count = ir.shape_of(signature.types[result.argument]).count(ir.DYNAMIC)
        own = () if result.is_in_place else [next(sizes) for _ in range(count)]
        results.append(result._replace(sizes=own))
    return results
