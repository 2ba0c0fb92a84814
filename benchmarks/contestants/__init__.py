"""Each way to launch a kernel, and the worker process that times it."""
