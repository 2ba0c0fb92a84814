"""Poison: values that an operation has left undefined, followed until something uses them."""
