"""Definitions, as plain loops, of the ops that MLIR cannot lower for the CPU, or lowers wrongly.

The reference uses them, and so does the host's side of a program. No kernel does.
"""
