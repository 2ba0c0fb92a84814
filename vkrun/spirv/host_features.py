"""The Vulkan features with which a host defines what would otherwise be a kernel's fault."""

ROBUST_READS = "robustBufferAccess"
ROBUST_WRITES = "robustBufferAccess2"  # The first version may let a write land inside its buffer.
ROBUST_IMAGES = "robustImageAccess"
SIGNED_REMAINDERS = "maintenance8"
HOST_FEATURES = ROBUST_READS, ROBUST_WRITES, ROBUST_IMAGES, SIGNED_REMAINDERS
