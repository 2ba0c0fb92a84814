"""The dispatch graph of a function, and the partitioning that builds it. It emits no code."""
