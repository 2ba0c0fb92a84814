"""Saving launches as case files that can be replayed."""
