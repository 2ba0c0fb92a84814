"""Plumbing that every layer uses: errors, files, the disk cache and other programs."""
