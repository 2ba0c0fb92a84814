"""The parts of launch.py that the other benchmarks share."""
