"""Passes on either side of MLIR's bufferisation, which turns tensors into memrefs."""
