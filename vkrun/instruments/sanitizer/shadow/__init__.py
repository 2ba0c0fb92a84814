"""Shadow memory, and the clocks that tell whether two accesses to it are ordered."""
