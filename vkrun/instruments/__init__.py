"""Rewrites that make a kernel log what it does, and readers of those logs. None needs a device."""
