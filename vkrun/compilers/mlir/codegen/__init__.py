"""Code generation: a kernel's IR in, and IR that MLIR's SPIR-V conversions lower correctly out.

Every value becomes an array of lanes (`core/vector.py`), so an op that only moves elements emits
nothing, and any other is emitted once for each piece of up to four lanes along the last dimension.
"""
