"""Launches that are ready to run: their bound resources, and the commands that they record."""
