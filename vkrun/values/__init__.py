"""Text and files to arrays and back, and the comparison of arrays."""
