"""The way to a Vulkan driver: the loader, the instance, and physical and logical devices."""
