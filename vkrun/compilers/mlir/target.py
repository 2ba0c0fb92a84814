"""What the compiler is told of a device."""

from collections.abc import Container
from typing import NamedTuple

from vkrun.spirv.passes import reconvergence

WIDTH = 4  # The most lanes that a SPIR-V vector has.
MOST_INVOCATIONS = 1024  # In a workgroup whose size is known only at run time.
# The capabilities that change what the compiler emits.
_TYPES = (
    *("Int8", "Int16", "Int64", "Float16", "Float64"),
    *("StorageBuffer8BitAccess", "StorageBuffer16BitAccess", "Int64Atomics"),
)
CAPABILITIES = (
    *(*_TYPES, "AtomicFloat32AddEXT"),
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
    f"shader{mode}Float{width}": f"{mode} {width}"
    for mode in ("SignedZeroInfNanPreserve", "RoundingModeRTE")
    for width in (16, 32, 64)
}
_FEWEST_BUFFERS = 4  # Every device binds these, which are enough for any one op of `arith`.
_LOGS = 3  # vkrun may add a buffer each for printing, the sanitizer and the guard of loops.
_PORTABLE_BUFFERS = 30  # SwiftShader binds so many to a kernel, and MoltenVK one more.


class CompileTarget(NamedTuple):
    """All that the compiler knows of a device."""

    capabilities: tuple[str, ...]
    subgroup_size: int
    cooperative_matrices: tuple[tuple[object, ...], ...] | None  # None allows any.
    float_modes: tuple[str, ...] = ()  # Each is an execution mode and a width, as in `FLOAT_MODES`.
    hides_extensions: bool = False  # Whether the driver must not see that an i64 was an i32.
    is_cpu: bool = False  # Whether the lanes of a subgroup are those of a processor's register.
    has_whole_subgroups: bool = False  # Whether `subgroup_size` invocations surely form one.
    has_scalar_code: bool = True  # Whether a CPU computes once what is the same in all lanes.
    optimises: bool = True  # Whether the driver's compiler does.
    has_vector_loads: bool = False  # Whether a CPU loads what neighbouring lanes read at once.
    has_accurate_sine: bool = False  # Whether the driver reduces all but huge angles itself.
    misnumbers_subgroups: bool = False  # Whether it does so where one would span two rows.
    subgroup_sizes: tuple[int, ...] = ()  # Those that a kernel can require from the driver.
    max_sized_subgroups: int = 0  # How many subgroups the workgroup of such a kernel may have.
    fills_subgroups: bool = True  # Whether a subgroup has all the lanes that its size promises.
    reconverges: bool = True  # Whether lanes can be made to reconverge after any branch.
    max_buffers: int = _PORTABLE_BUFFERS - _LOGS  # How many one kernel should bind at most.
    max_invocations: int = 128  # In a workgroup. Every device allows this many,
    max_workgroup_bytes: int = 16 << 10  # and this much of its memory.
    max_buffer_bytes: int = 1 << 27  # A power of two. Every device binds this many bytes.
    emulates_subgroups: bool = False  # Whether the size of the device's own subgroups is unknown.
    # How many iterations an invocation may spend in vkrun's own loops, if the driver stops loops.
    loop_budget: int | None = None

    @property
    def is_a_device(self) -> bool:
        """Whether it is one device, and not whichever will run the modules later."""
        return self.cooperative_matrices is not None


# With no device, nothing is emulated, and the launch checks what the module turned out to need.
# It has no float mode, so its modules also run through Kompute.
ANY_DEVICE = CompileTarget(CAPABILITIES, subgroup_size=128, cooperative_matrices=None)


def portable(is_cpu: bool) -> CompileTarget:
    """Return a target whose code is right on every device that has the types which it uses.

    It avoids each known fault of any driver. `is_cpu` decides only which schedules it gets.
    """
    return CompileTarget(
        _TYPES,
        subgroup_size=8 if is_cpu else 32,
        cooperative_matrices=(),
        hides_extensions=True,
        is_cpu=is_cpu,
        emulates_subgroups=True,
    )


def of(
    capabilities: Container[str],
    features: Container[str],
    subgroup_size: int,
    matrices: tuple[tuple[object, ...], ...],
    hides_extensions: bool,
    is_cpu: bool = False,
    has_sized_subgroups: bool = False,
    max_storage_buffers: int = _PORTABLE_BUFFERS,
) -> CompileTarget:
    """Return a device's target.

    It has only what changes code, so that devices can share a cache.
    """
    relevant = tuple(
        each
        for each in CAPABILITIES
        if each in capabilities and (each not in _NEEDS or _NEEDS[each] in features)
    )
    modes = tuple(mode for name, mode in FLOAT_MODES.items() if name in features)
    widths = [width for width in (16, 32, 64) if width == 32 or f"Float{width}" in relevant]
    if not all(f"RoundingModeRTE {width}" in modes for width in widths):
        # Many devices take a rounding mode only for several widths at once.
        modes = tuple(mode for mode in modes if not mode.startswith("Rounding"))
    whole = has_sized_subgroups and "GroupNonUniformArithmetic" in relevant
    target = CompileTarget(relevant, subgroup_size, matrices, modes, hides_extensions)
    return target._replace(
        is_cpu=is_cpu,
        has_whole_subgroups=whole,
        fills_subgroups=has_sized_subgroups or "computeFullSubgroups" in features,
        reconverges=is_cpu or reconvergence.is_offered(features),
        max_buffers=max(max_storage_buffers - _LOGS, _FEWEST_BUFFERS),
    )
