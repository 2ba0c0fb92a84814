"""The Vulkan objects that a launch uses: memory, descriptor sets and pipelines."""
