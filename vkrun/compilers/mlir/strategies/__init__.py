"""Choosing how each linalg region of a dispatch graph is run. Nothing here emits code.

A strategy looks at a region and offers candidates. The chosen one replaces the region with
dispatches, or with smaller regions and the temporaries between them.
"""
