"""The instrument that finds the faults which a driver forgives."""
