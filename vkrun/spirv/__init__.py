"""Parse, reflect and rewrite SPIR-V. Nothing here calls Vulkan."""
