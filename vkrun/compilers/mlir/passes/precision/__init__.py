"""Passes that decide the precision of floats."""
