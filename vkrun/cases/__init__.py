"""A case: its settings, its file, and running it."""
