"""Code that runs on the CPU: the host's side of a program with `@main`."""
