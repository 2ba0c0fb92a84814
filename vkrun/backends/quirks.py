"""What is known of drivers, and cannot be asked of Vulkan."""

from typing import NamedTuple


class Quirks(NamedTuple):
    """The defaults describe a discrete GPU."""

    # Kernels work on mapped memory at full speed, so it needs no copy in device-local memory.
    shares_memory: bool = False
    # The host sees a kernel's writes without a host-read barrier, which Kompute leaves out.
    needs_no_host_barrier: bool = False
    # Checking each access takes up to a fifth of a simple kernel's time.
    checks_bounds_slowly: bool = False
    # A write out of bounds is dropped, even without robustBufferAccess2.
    drops_stray_writes: bool = False
    # It may import host memory for buffers although it says that it cannot, as SwiftShader does.
    imports_unannounced: bool = False
    # Results are ready before the fence is signalled: some 15 µs before, on lavapipe.
    signals_fences_late: bool = False
    # It crashes if it is used after its global destructors, unless it was unloaded before them.
    must_unload_before_exit: bool = False
    # It is chosen before other devices of its kind. Lavapipe has more features than SwiftShader.
    is_preferred: bool = False


# A device gets every row whose kind it has, or whose text is a part of its name.
_BY_KIND = {
    "cpu": [
        "shares_memory",
        "needs_no_host_barrier",
        "checks_bounds_slowly",
        "drops_stray_writes",
        "imports_unannounced",
        "signals_fences_late",
    ],
    "integrated": ["shares_memory"],
}
_BY_NAME = {"llvmpipe": ["is_preferred"], "SwiftShader": ["must_unload_before_exit"]}


def quirks_of(kind: str, name: str) -> Quirks:
    named = [quirk for text, row in _BY_NAME.items() if text in name for quirk in row]
    return Quirks(**dict.fromkeys([*_BY_KIND.get(kind, []), *named], True))
