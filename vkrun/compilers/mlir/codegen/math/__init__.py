"""Floating-point ops that Vulkan has no exact or accurate instruction for."""
