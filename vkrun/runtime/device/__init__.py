"""An open device, with its buffers, its recordings and their lifetimes."""
