"""The code of linalg ops, tiled as their schedule says."""
