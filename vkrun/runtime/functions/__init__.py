"""An MLIR function as a Python callable, on a device or on the CPU reference."""
