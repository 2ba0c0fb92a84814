"""Rewrites of bufferised IR that turn an op into ops which each fit one dispatch."""
