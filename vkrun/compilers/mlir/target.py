"""What the compiler is told of a device."""

from collections.abc import Container
from typing import NamedTuple

WIDTH = 4  # The most lanes that a SPIR-V vector has.
# The capabilities that change what the compiler emits.
CAPABILITIES = (
    *("Int8", "Int16", "Int64", "Float16", "Float64"),
    *("StorageBuffer8BitAccess", "StorageBuffer16BitAccess", "Int64Atomics", "AtomicFloat32AddEXT"),
    *("GroupNonUniform", "GroupNonUniformArithmetic", "GroupNonUniformShuffle"),
    *("CooperativeMatrixKHR", "VulkanMemoryModel"),
)


class CompileTarget(NamedTuple):
    """All that the compiler knows of a device."""

    capabilities: tuple[str, ...]
    subgroup_size: int
    cooperative_matrices: tuple[tuple[object, ...], ...] | None  # None allows any.


# With no device, nothing is emulated, and the launch checks what the module turned out to need.
ANY_DEVICE = CompileTarget(CAPABILITIES, subgroup_size=128, cooperative_matrices=None)


def of(
    capabilities: Container[str], subgroup_size: int, matrices: tuple[tuple[object, ...], ...]
) -> CompileTarget:
    """Other capabilities are left out, so that similar devices share entries in the cache."""
    relevant = tuple(each for each in CAPABILITIES if each in capabilities)
    return CompileTarget(relevant, subgroup_size, matrices)
