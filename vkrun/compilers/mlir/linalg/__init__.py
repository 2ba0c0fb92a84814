"""Bufferised linalg ops to kernels: which ops share a kernel, and how it is tiled."""
