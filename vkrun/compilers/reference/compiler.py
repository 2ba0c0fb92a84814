"""The stages from a file's text to a `ReferenceProgram`."""

from typing import Any

from xdsl.ir import Operation
from xdsl.rewriter import Rewriter

from vkrun.base.errors import InputError
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.analysis import signature
from vkrun.compilers.mlir.host.definitions import replacement
from vkrun.compilers.mlir.host.definitions.functions import Definitions, spelled
from vkrun.compilers.mlir.ir import launches
from vkrun.compilers.mlir.passes import pipelines
from vkrun.compilers.mlir.passes.manager import (
    CompilationUnit,
    MlirPass,
    Pass,
    Pipeline,
    run_passes,
)
from vkrun.compilers.mlir.precompiled import LOWERED
from vkrun.compilers.mlir.source import Source
from vkrun.compilers.mlir.target import ANY_DEVICE
from vkrun.compilers.options import Options
from vkrun.compilers.reference import eight_bit_floats, entry, flat_module, foreign_ops, linker
from vkrun.compilers.reference.coroutines import Launches
from vkrun.compilers.weights import Weights
from vkrun.executable.function import Signature
from vkrun.executable.programs import ReferenceProgram

# Bufferisation comes first, since many passes fold, and MLIR 22 has wrong folds on tensors.
_BUFFERISE = ["convert-elementwise-to-linalg", *pipelines.BUFFERIZE_FOR_CPU]
_TO_LLVM = [
    "generate-runtime-verification{verbose-level=0}",
    "convert-linalg-to-loops",
    "scf-forall-to-for",
    "func.func(lower-vector-mask)",
    "expand-strided-metadata",
    "lower-affine",
    "math-expand-ops{ops=clampf}",
    "convert-math-to-funcs",
    "convert-math-to-llvm{approximate-log1p=false}",
    "convert-math-to-libm",
    "convert-scf-to-cf",
    "convert-vector-to-llvm{force-32bit-vector-indices=false}",
    "convert-to-llvm",
    "reconcile-unrealized-casts",
]
_ONLY_READ = (
    *("memref.load", "memref.dim", "vector.load", "vector.transfer_read", "vector.maskedload"),
    *("vector.gather", "vector.expandload", "gpu.subgroup_mma_load_matrix"),
)


def compile_reference(source: Source, options: Options, weights: Weights) -> ReferenceProgram:
    if options.entry in (None, "main") and signature.host_main(source.module):
        raise InputError(
            f"{source.shown} is a host program, which has no arguments to compare: name one of "
            "its other functions, or a gpu.func, as the entry point"
        )
    if ir.find(source.module, *LOWERED):
        raise InputError(f"{source.shown} has SPIR-V in it, which the reference cannot run")
    unit = CompilationUnit(source, ANY_DEVICE._replace(is_cpu=True), options)
    run_passes(_passes(), unit)
    function, (names, types, results, unsigned) = unit.entry_point(), unit.signature
    name = ir.get(function, "sym_name")
    is_kernel = ir.name_of(function) == "gpu.func"
    local_size = launches.local_size_of(function) if is_kernel else None
    for op in unit.module.walk():
        for resource in (ir.get(op, key) for key in ("value", "initial_value")):
            if isinstance(resource, ir.Blob):
                weights.reader_of(resource.key, resource.nbytes)  # It refuses a short one.
    arguments = signature.describe(function, names, types, unsigned)
    values = ir.body_of(function).args[: len(ir.get(function, "function_type").inputs)]
    written = {each.argument for each in results}
    written |= {x.index for x in values if ir.is_memref(x) and _may_write(x)}
    lanes = [_lanes_of(function, type_) for type_ in types]
    flat = flat_module.flatten(function)
    axes = [
        ir.get(op, "dimension", "x")
        for op in ir.find(flat, "gpu.thread_id", "gpu.block_id", "gpu.global_id", "gpu.grid_dim")
    ]
    declared = [
        size for op in ir.find(flat, "gpu.func") if (size := launches.declared_subgroup_size(op))
    ]
    widths = [ir.constant_of(op.operands[2]) for op in ir.find(flat, "gpu.shuffle")]
    widths += (ir.get(op, "warp_size") for op in ir.find(flat, "gpu.warp_execute_on_lane_0"))
    declared = declared or [1 << (x - 1).bit_length() for x in widths if x and 32 < x <= 128]
    definitions, state = Definitions(), entry.state_of(flat)
    text, uses_subgroups = _for_the_host(flat, function, local_size, definitions, state)
    if replacement.needs_bufferising(flat) or eight_bit_floats.users_in(flat):
        bufferised = source.run_mlir_opt(text, _BUFFERISE)
        eight_bit_floats.define(bufferised, definitions)
        replacement.define(bufferised, definitions)
        text = "\n".join([*map(spelled, ir.children_of(bufferised)), *definitions.take()])
    lowered = source.tools.optimise("reference", text, _BUFFERISE + _TO_LLVM)
    source.require_llvm(lowered, "the reference has no definition of it")
    return ReferenceProgram(
        name,
        Signature(arguments, results),
        linker.link(source.tools, weights.appended_to(lowered)),
        sorted(written),
        [len(entry.dimensions_of(type_)) for type_ in types],
        lanes,
        list(local_size) if local_size else None,
        reads_yz=is_kernel and any(axis != "x" for axis in axes),
        uses_subgroups=uses_subgroups,
        subgroup_size=max(declared, default=None),
        state_bytes=sum(map(entry.room_for, state), entry.STATE_HEADER) if state else 0,
    )


def _passes() -> list[Pass | MlirPass]:
    """Return the reference's pipeline, in which its own definitions replace some decompositions."""
    passes = pipelines.passes_of(Pipeline.REFERENCE)
    place = [each.name for each in passes].index("decompose-composites")
    return [
        *passes[:place],
        Pass("define-foreign-ops", Pipeline.REFERENCE, foreign_ops.define),
        *passes[place:],
    ]


def _for_the_host(
    module: Operation,
    function: Operation,
    local_size: Any,
    definitions: Definitions,
    state: list[Operation],
) -> tuple[str, bool]:
    """Return the text of a module with no gpu op left in it, and whether it uses subgroups."""
    replacer = Launches(module, definitions)
    for launch in ir.find(module, "gpu.launch", "gpu.launch_func"):
        replacer.replace(launch)
    callee = replacer.launcher(function, local_size) if local_size else function
    needed = flat_module.reached_from([callee, *replacer.added])
    for symbol in ir.children_of(module):
        if symbol not in needed:
            Rewriter.erase_op(symbol)
        elif ir.name_of(symbol) == "func.func":
            symbol.attributes["llvm.linkage"] = ir.attribute("#llvm.linkage<internal>")
    flat_module.serialise(module, definitions)
    eight_bit_floats.define(module, definitions)
    replacement.define(module, definitions)
    for op in module.walk():
        if ir.name_of(op).startswith("gpu."):
            raise ir.refusal(op, "the reference has no definition of it")
        if ir.get(op, "roundingmode"):  # LLVM would pass over it. The mode 0 is the usual one.
            raise ir.refusal(op, "the reference rounds only to nearest even")
    symbols = [spelled(symbol) for symbol in ir.children_of(module)]
    main = entry.text(function, callee, bool(local_size), state)
    return "\n".join([*symbols, *definitions.take(), main]), replacer.uses_subgroups


def _may_write(memref: Any) -> bool:
    def writes(op: Operation, position: int) -> bool:
        if ir.name_of(op).startswith("linalg.") and ir.get(op, "operandSegmentSizes"):
            return bool(position >= ir.get(op, "operandSegmentSizes")[0])
        if views := [result for result in op.results if ir.is_memref(result)]:
            return bool(op.regions) or ir.name_of(op) == "func.call" or any(map(_may_write, views))
        return ir.name_of(op) not in _ONLY_READ and (ir.name_of(op), position) != ("memref.copy", 0)

    return any(writes(use.operation, use.index) for use in memref.uses)


def _lanes_of(function: Operation, type_: Any) -> int:
    """Return the length of the rows of a memref of vectors, or 1 for any other type."""
    shape = ir.lanes_of(type_)
    if shape and ir.element_of(type_) == "i1":
        raise ir.refusal(function, f"the CPU packs the booleans of {type_} into bits")
    return shape[-1] if shape else 1
