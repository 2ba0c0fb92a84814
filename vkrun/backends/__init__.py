"""The two ways to reach a device. Backends know bytes, never types or shapes."""
