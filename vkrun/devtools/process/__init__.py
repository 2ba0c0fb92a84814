"""Running work in a child process, which may crash or hang without harm."""
