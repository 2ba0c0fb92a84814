"""Comparing the results of two runs, and drawing their errors."""
