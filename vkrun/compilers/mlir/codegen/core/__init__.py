"""The values and variables of a kernel, and the builder that emits ops on them."""
