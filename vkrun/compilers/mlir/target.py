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
# A device has these capabilities if it has any one of several features, but we need a certain one.
_NEEDS = {
    "AtomicFloat32AddEXT": "shaderBufferFloat32AtomicAdd",
    "Int64Atomics": "shaderBufferInt64Atomics",
}
# The execution modes that make floats exact, by the device properties that offer them.
FLOAT_MODES = {
    **{
        f"shaderSignedZeroInfNanPreserveFloat{n}": f"SignedZeroInfNanPreserve {n}"
        for n in (16, 32, 64)
    },
    "shaderRoundingModeRTEFloat16": "RoundingModeRTE 16",
}


class CompileTarget(NamedTuple):
    """All that the compiler knows of a device."""

    capabilities: tuple[str, ...]
    subgroup_size: int
    cooperative_matrices: tuple[tuple[object, ...], ...] | None  # None allows any.
    float_modes: tuple[str, ...] = ()  # Each is an execution mode and a width, as in `FLOAT_MODES`.
    hides_extensions: bool = False  # Whether the driver must not see that an i64 was an i32.
    fast_math: bool = False  # Whether every op has all the `fastmath` flags.
    wanted_subgroup_size: int | None = None  # The user's, which is emulated if it is another.
    fuses: bool = True  # Whether linalg ops on different memrefs may share a kernel.
    is_cpu: bool = False  # Whether the lanes of a subgroup are those of a processor's register.
    has_whole_subgroups: bool = (
        False  # Whether `subgroup_size` invocations are surely one subgroup.
    )
    has_scalar_code: bool = True  # Whether a CPU computes once what is the same in all lanes.
    merges_equal_kernels: bool = True  # The sanitizer needs each with its own lines and names.
    ranks: tuple[int, ...] = ()  # For each module, which of its candidate schedules it has.


# With no device, nothing is emulated, and the launch checks what the module turned out to need.
# It has no float mode, so its modules also run through Kompute.
ANY_DEVICE = CompileTarget(CAPABILITIES, subgroup_size=128, cooperative_matrices=None)


def of(
    capabilities: Container[str],
    features: Container[str],
    subgroup_size: int,
    matrices: tuple[tuple[object, ...], ...],
    hides_extensions: bool,
    is_cpu: bool = False,
    has_sized_subgroups: bool = False,
) -> CompileTarget:
    """Other capabilities are left out, so that similar devices share entries in the cache."""
    relevant = tuple(
        each
        for each in CAPABILITIES
        if each in capabilities and (each not in _NEEDS or _NEEDS[each] in features)
    )
    modes = tuple(mode for name, mode in FLOAT_MODES.items() if name in features)
    whole = has_sized_subgroups and "GroupNonUniformArithmetic" in relevant
    target = CompileTarget(relevant, subgroup_size, matrices, modes, hides_extensions)
    return target._replace(is_cpu=is_cpu, has_whole_subgroups=whole)
