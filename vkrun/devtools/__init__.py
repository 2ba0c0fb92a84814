"""Tools for a kernel's author: the sanitizer, capture, timing, comparison and isolation."""
