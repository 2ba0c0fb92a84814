"""The entry points that join the compilers and the developer tools to the runtime.

Compilers, cases and tools are imported when first used, so that a host pays only for what it calls.
"""
