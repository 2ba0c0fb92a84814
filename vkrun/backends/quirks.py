"""What is known about particular drivers, and cannot be asked of Vulkan."""

from collections.abc import Container
from typing import NamedTuple


class Quirks(NamedTuple):
    """The peculiarities of one driver. The defaults describe a discrete GPU."""

    # Kernels work on mapped memory at full speed, so it needs no copy in device-local memory.
    shares_memory: bool = False
    # The host sees a kernel's writes without a host-read barrier, which Kompute leaves out.
    needs_no_host_barrier: bool = False
    # Checking each access takes up to a fifth of a simple kernel's time.
    checks_bounds_slowly: bool = False
    # A write out of bounds is dropped, even without robustBufferAccess2.
    drops_writes_out_of_bounds: bool = False
    # It may import host memory for buffers although it says that it cannot, as SwiftShader does.
    imports_unannounced: bool = False
    # It works on imported memory through the pointer, and pins nothing, so any page will do.
    imports_any_page: bool = False
    # It has no watchdog and cannot be lost. It runs subgroups of the size that it reports.
    is_dependable: bool = False
    # Results are ready before the fence is signalled: some 15 µs before, on lavapipe.
    signals_fences_late: bool = False
    # Its threads hand each command on, which is far quicker if our core yields than if it sleeps.
    gains_from_yielding: bool = False
    # It crashes if it is used after its global destructors, unless it was unloaded before them.
    must_unload_before_exit: bool = False
    # It may end loops early, in silence. Lavapipe 22.3 does, and 26.2 does not.
    may_stop_loops: bool = False
    # It waits at a barrier that no lane reaches, and ends a workgroup with its first subgroup.
    abandons_subgroups: bool = False
    # It compares an i32 that was sign-extended to i64 wrongly. Lavapipe 22.3 does.
    miscompares_extended: bool = False
    # It takes a memory fence for a barrier, which breaks an uneven loop. Lavapipe 22.3 does.
    waits_at_fences: bool = False
    # It takes a subgroup's barrier for the workgroup's, with the same effect.
    widens_subgroup_barriers: bool = False
    # It starts a new subgroup with each row of a workgroup, and numbers them as if it did not.
    misnumbers_subgroups: bool = False
    # The lanes of a subgroup are those of one of the processor's registers.
    runs_on_the_cpu: bool = False
    # What is the same in all lanes is still computed in each. Lavapipe 26.2 computes it once.
    lacks_scalar_code: bool = False
    # Its compiler emits each instruction as it comes, and keeps values on the stack.
    optimises_nothing: bool = False
    # It starts a thread for each core, and gives each an equal part of a dispatch.
    deals_work_to_threads: bool = False
    # Its compiler is LLVM, which merges scalar loads through one device address.
    can_merge_loads: bool = False
    # It loads and stores each component of a vector on its own, so wider components are faster.
    splits_vectors: bool = False
    # Its sine and cosine of f32 are within 2e-7 up to angles of ten million, as lavapipe's are.
    has_accurate_sine: bool = False
    # It is chosen before other devices of its kind. Lavapipe has more features than SwiftShader.
    is_preferred: bool = False

    @property
    def merges_loads(self) -> bool:
        """Whether it can be made to load neighbouring elements at once, in place of a gather."""
        return self.can_merge_loads and not self.lacks_scalar_code

    def has_vector_loads(self, features: Container[str]) -> bool:
        """Return whether it merges loads, and has the device addresses that they go through."""
        return self.merges_loads and "bufferDeviceAddress" in features


# A device gets every row whose kind it has, or whose text is a part of its name.
_BY_KIND = {
    "cpu": [
        "shares_memory",
        "needs_no_host_barrier",
        "checks_bounds_slowly",
        "drops_writes_out_of_bounds",
        "imports_unannounced",
        "imports_any_page",
        "is_dependable",
        "signals_fences_late",
        "runs_on_the_cpu",
    ],
    "integrated": ["shares_memory"],
}
_BY_NAME = {
    "llvmpipe": [
        "is_preferred",
        "gains_from_yielding",
        "splits_vectors",
        "can_merge_loads",
        "deals_work_to_threads",
        "has_accurate_sine",
        "widens_subgroup_barriers",
        "abandons_subgroups",
    ],
    "SwiftShader": ["must_unload_before_exit", "lacks_scalar_code", "optimises_nothing"],
}
# These hold only before a major version of the driver. Old lavapipes give their version as 0.0.1.
_BEFORE_VERSION = {
    ("llvmpipe", 26): [
        "may_stop_loops",
        "miscompares_extended",
        "misnumbers_subgroups",
        "waits_at_fences",
        "lacks_scalar_code",
    ]
}


def quirks_of(kind: str, name: str, major_version: int = 0) -> Quirks:
    rows = [_BY_KIND.get(kind, []), *(row for text, row in _BY_NAME.items() if text in name)]
    for (text, fixed_in), row in _BEFORE_VERSION.items():
        rows += [row] * (text in name and major_version < fixed_in)
    return Quirks(**{quirk: True for row in rows for quirk in row})
