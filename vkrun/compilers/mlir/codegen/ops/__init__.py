"""The patterns for ops on integers, vectors and memory, one file for each family."""
