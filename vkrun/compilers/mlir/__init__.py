"""MLIR to an `Executable`."""
