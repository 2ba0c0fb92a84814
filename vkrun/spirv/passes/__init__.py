"""Changes to a module. Each pass reads the analysis, and writes through the builder."""
