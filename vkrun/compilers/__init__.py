"""From source files to what the runtime launches. Nothing here touches a device."""
