"""Splitting a function or a host program into kernels and the steps that launch them."""
