"""The same MLIR as a program for the CPU, to judge what the devices compute.

It goes through MLIR's own lowering to LLVM, and shares no code with our kernels. Where MLIR has no
lowering, or a wrong one, an op becomes a call to a function that spells out its definition.
"""
