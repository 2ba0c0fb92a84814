"""Questions about the IR that several stages ask. Nothing here is a pass."""
