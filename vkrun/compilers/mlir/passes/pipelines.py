"""Every pass, in the order in which they run. A pipeline is those of them that have its flag.

They start from a `Source`, which has been parsed and has been through the user's own passes.
"""

from collections.abc import Callable

from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.pass_lists import (
    BOUNDARIES,
    BUFFERIZE,
    FOLD,
    FUSE,
    GENERALIZE,
    INLINE,
    TO_LINALG,
    TO_PARALLEL,
    TO_SCF,
)
from vkrun.compilers.mlir.passes import calling_convention
from vkrun.compilers.mlir.passes.bufferization import (
    dead_functions,
    loop_yields,
    memref_simplification,
    mutable_globals,
    out_params,
    parallel_loops,
    result_copies,
    result_temporaries,
    tensor_spills,
)
from vkrun.compilers.mlir.passes.decomposition import composites
from vkrun.compilers.mlir.passes.fusion import outs_as_inputs, rematerialization
from vkrun.compilers.mlir.passes.manager import (
    BufferizationError,
    CompilationUnit,
    MlirPass,
    Pass,
    Pipeline,
    run_passes,
)
from vkrun.compilers.mlir.passes.precision import (
    constant_truncation,
    contractions,
    f64_demotion,
    integer_signs,
)
from vkrun.compilers.mlir.passes.safety import foreign_ops, size_checks, verifiers, zero_fill
from vkrun.compilers.mlir.passes.workarounds import (
    concatenations,
    kernel_branches,
    masked_transfers,
    restrict_flags,
    scalar_shuffles,
    switch_selectors,
)

KERNEL, IN_PLACE, COPYING, HOST, REFERENCE = Pipeline
FUNCTION = IN_PLACE | COPYING
DEVICE = KERNEL | FUNCTION
ALL = DEVICE | HOST | REFERENCE

# Code for the CPU can allocate at any time, so it never needs the fallback with copies.
BUFFERIZE_FOR_CPU = [
    f"one-shot-bufferize{{{BOUNDARIES} allow-return-allocs-from-loops}}",
    "convert-bufferization-to-memref",
]
_BUFFERIZE_HOST = [*TO_LINALG, *BUFFERIZE_FOR_CPU, FOLD, "cse"]
_FROM_TOSA = [
    "func.func(tosa-optional-decompositions,tosa-infer-shapes,tosa-make-broadcastable)",
    "tosa-to-mlprogram",
    "func.func(tosa-to-scf,tosa-to-linalg-named,tosa-to-linalg)",
    "tosa-to-arith{include-apply-rescale=true}",
    "tosa-to-tensor",
    "lower-affine",
    FOLD,
]
# Only the transform dialect can split a softmax.
_SOFTMAX_SCRIPT = """
transform.named_sequence @__transform_main(%root: !transform.any_op) {
  %softmax = transform.structured.match ops{["linalg.softmax"]} in %root
    : (!transform.any_op) -> !transform.any_op
  transform.structured.decompose_interface %softmax : (!transform.any_op) -> !transform.any_op
  transform.yield
}
"""


def _has(prefix: str) -> Callable[[Operation], bool]:
    """Return a test for whether a module has an op whose name starts so."""
    return lambda module: any(ir.name_of(op).startswith(prefix) for op in module.walk())


def _has_tensors(module: Operation) -> bool:
    return any(ir.is_tensor(x) for op in module.walk() for x in (*op.results, *op.operands))


PASSES: list[Pass | MlirPass] = [
    # Bring what exporters write into the dialects and types that the other passes know.
    MlirPass("lower-tosa", ALL, _FROM_TOSA, when=_has("tosa.")),
    Pass("erase-integer-signs", DEVICE | REFERENCE, integer_signs.erase),
    Pass("declare-globals", ALL, mutable_globals.declare),
    # Respell what MLIR 22 gets wrong. This must come before any of its passes that folds.
    Pass("outline-kernel-branches", ALL, kernel_branches.outline),
    MlirPass("lift-kernel-branches", ALL, TO_SCF, when=kernel_branches.are_outlined),
    Pass("protect-masked-transfers", ALL, masked_transfers.protect),
    Pass("expand-scalar-shuffles", ALL, scalar_shuffles.expand),
    Pass("clamp-switch-selectors", ALL, switch_selectors.clamp),
    Pass("restore-restrict-flags", ALL, restrict_flags.restore),
    Pass("verify-matrix-transposes", ALL, verifiers.verify_matrix_transposes),
    Pass("verify-foreign-ops", ALL, foreign_ops.verify),
    # Fix what the program means, while its ops are still those that the user wrote.
    Pass("mark-destinations", DEVICE | REFERENCE, calling_convention.mark_destinations),
    Pass("zero-temporaries", DEVICE, zero_fill.zero_temporaries),
    Pass("zero-empty-tensors", DEVICE | HOST, zero_fill.zero_empty_tensors),
    Pass("zero-all-allocations", REFERENCE, zero_fill.zero_all_allocations),
    Pass("insert-size-checks", ALL, size_checks.insert),
    # Decompose the ops into those that the later stages know.
    Pass("allow-empty-concat-parts", ALL, concatenations.allow_empty_parts),
    Pass("parallelize-composites", FUNCTION, composites.parallelize),
    Pass("decompose-composites", ALL, composites.decompose),
    MlirPass(
        "decompose-softmax", ALL, ["transform-interpreter"], _has("linalg.softmax"), _SOFTMAX_SCRIPT
    ),
    # A named op would no longer be valid with real arithmetic in its body.
    MlirPass("lower-complex", ALL, [GENERALIZE, "convert-complex-to-standard"], _has("complex.")),
    MlirPass("generalize-named-ops", DEVICE, [GENERALIZE], when=_has("linalg.")),
    Pass("verify-gpu-ops", DEVICE | REFERENCE, verifiers.verify_gpu_ops),
    Pass("verify-tensor-ops", FUNCTION | REFERENCE, verifiers.verify_tensor_ops),
    Pass("verify-host-tensor-ops", HOST, verifiers.verify_host_tensor_ops),
    Pass("read-signature", DEVICE | REFERENCE, calling_convention.read_signature),
    # A host program goes to memrefs as it stands.
    Pass("copy-host-globals", HOST, mutable_globals.copy_on_access),
    MlirPass("bufferize-host", HOST, _BUFFERIZE_HOST, when=_has_tensors),
    MlirPass("lower-host-loops", HOST, [*TO_PARALLEL, FOLD]),
    Pass("allow-fma-in-contractions", DEVICE | HOST, contractions.allow_fma),
    # A function is fused first, and then writes its results into arguments.
    Pass("remove-dead-functions", FUNCTION, dead_functions.remove),
    Pass("read-outs-as-inputs", FUNCTION, outs_as_inputs.add_inputs),
    Pass("results-to-out-params", IN_PLACE, out_params.convert),
    Pass("copy-results-to-out-params", COPYING, out_params.convert_with_copies),
    Pass("update-globals-in-place", IN_PLACE, mutable_globals.update_in_place),
    Pass("copy-globals", FUNCTION, mutable_globals.copy_on_access),
    Pass("yield-in-place", IN_PLACE, loop_yields.yield_in_place),
    Pass("spill-carried-tensors", COPYING, tensor_spills.spill),
    Pass("rematerialize", FUNCTION, rematerialization.store_or_recompute),
    MlirPass("inline", FUNCTION, INLINE),
    MlirPass("fuse-elementwise", FUNCTION, [*TO_LINALG, *FUSE]),
    MlirPass("bufferize", FUNCTION, BUFFERIZE, error=BufferizationError),
    MlirPass("lower-loops", FUNCTION, TO_PARALLEL),
    Pass("simplify-memrefs", FUNCTION, memref_simplification.simplify),
    Pass("restore-parallel-loops", FUNCTION, parallel_loops.restore),
    Pass("verify-no-carried-memrefs", IN_PLACE, verifiers.verify_no_carried_memrefs),
    Pass("insert-result-copies", FUNCTION, result_copies.insert),
    Pass("eliminate-result-temporaries", FUNCTION, result_temporaries.eliminate),
    # Do without f64 where that is allowed.
    Pass("fold-constant-truncations", DEVICE, constant_truncation.fold),
    Pass("demote-f64", DEVICE, f64_demotion.demote),
]


def passes_of(pipeline: Pipeline) -> list[Pass | MlirPass]:
    return [each for each in PASSES if pipeline in each.pipelines]


def run_function_pipeline(unit: CompilationUnit) -> None:
    """Run the passes that update tensors in place, or if that fails, those that copy them.

    Only MLIR's own analysis can tell whether updates in place are possible, so they are tried. The
    passes that both pipelines start with run once.
    """
    in_place, copying = passes_of(IN_PLACE), passes_of(COPYING)
    fork = next(n for n, each in enumerate(in_place) if each is not copying[n])
    run_passes(in_place[:fork], unit)
    original = unit.module
    updates = *ir.CONTROL_FLOW, mutable_globals.STORE
    copies_may_help = unit.signature.results[1:] or ir.find(original, *updates)
    if copies_may_help:
        unit.module = original.clone()
    try:
        run_passes(in_place[fork:], unit)
    except BufferizationError:
        if not copies_may_help:
            raise
        unit.module = original
        run_passes(copying[fork:], unit)
