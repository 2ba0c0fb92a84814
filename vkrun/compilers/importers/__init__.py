"""Models of other frameworks as MLIR, through torch-mlir. Each needs an extra of its own."""
