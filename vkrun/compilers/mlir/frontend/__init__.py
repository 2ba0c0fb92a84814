"""Reading a function: its entry point, its signature, and its tensors."""
