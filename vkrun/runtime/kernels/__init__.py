"""A SPIR-V kernel as a Python callable."""
