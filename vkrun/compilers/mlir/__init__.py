"""MLIR to an `Executable`. `cached` is the way in, and imports xDSL only if it must compile."""
