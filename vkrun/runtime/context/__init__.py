"""The state that every use of an open device shares: its lock, its backend and its memory."""
