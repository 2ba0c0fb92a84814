"""Timing kernels and functions on the device, and searching for the fastest."""
