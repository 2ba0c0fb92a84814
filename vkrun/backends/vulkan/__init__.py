"""Launches through cffi, straight to the Vulkan loader."""
