"""Passes that prepare tensors for MLIR's elementwise fusion, and so decide what it fuses."""
