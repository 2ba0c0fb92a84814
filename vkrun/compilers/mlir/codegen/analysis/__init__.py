"""Analyses of a kernel's source ops, which settle what its code must know before it is emitted."""
