"""Bufferised linalg ops as nests of loops, and which of them share a kernel."""
