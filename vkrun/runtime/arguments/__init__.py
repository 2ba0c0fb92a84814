"""What a caller may pass for a binding, and how it is held against the kernel's types."""
