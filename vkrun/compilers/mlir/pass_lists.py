"""The lists of MLIR's own passes that nearly every function goes through.

This imports no xDSL, so that mlir-opt can be started with them before Python is ready for it.
"""

# These come with parsing. They fold no op of arith, memref, scf or vector, as others would before
# `passes/workarounds` has run.
TO_SCF = ["lift-cf-to-scf", "lower-affine"]
# Folding and deleting dead code, with none of the patterns: several of those are wrong in MLIR 22.
FOLD = "canonicalize{enable-patterns=none}"
GENERALIZE = "linalg-generalize-named-ops"
TO_LINALG = ["convert-elementwise-to-linalg", "convert-tensor-to-linalg"]
FUSE = [
    GENERALIZE,
    "resolve-ranked-shaped-type-result-dims",
    "linalg-fuse-elementwise-ops",
    FOLD,
]
BOUNDARIES = "bufferize-function-boundaries function-boundary-type-conversion=identity-layout-map"
BUFFERIZE = [
    "eliminate-empty-tensors",
    f"one-shot-bufferize{{{BOUNDARIES}}}",
    FOLD,
    "cse",
    FOLD,
]
INLINE = ["inline{default-pipeline=cse}", "symbol-dce"]
TO_PARALLEL = [GENERALIZE, "scf-forall-to-parallel", "lower-affine"]
TO_SPIRV = ["arith-expand", "cse", "gpu.module(convert-math-to-spirv)", "convert-gpu-to-spirv"]
# The runs of mlir-opt that a function of linalg ops takes between parsing and code generation.
OF_A_FUNCTION = [GENERALIZE], [*INLINE, *TO_LINALG, *FUSE, *BUFFERIZE, *TO_PARALLEL]
