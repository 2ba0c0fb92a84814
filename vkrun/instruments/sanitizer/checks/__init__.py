"""The checks, each of which looks for one kind of fault."""
