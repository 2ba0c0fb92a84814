"""Keeping MLIR's 64-bit `index` right in kernels that compute with 32 bits."""
