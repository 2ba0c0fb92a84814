"""Passes that respell the inputs that MLIR 22 gets wrong, as others that mean the same."""
