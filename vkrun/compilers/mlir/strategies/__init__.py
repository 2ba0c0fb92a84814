"""Choosing how the work of a group of nests is shared out. Nothing here emits code."""
