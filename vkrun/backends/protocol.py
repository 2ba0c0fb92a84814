"""The seam between the runtime and a backend. The runtime holds one lock around every call."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from vkrun.spirv.interface import CooperativeMatrix

Triple = tuple[int, int, int]
Pointer = Any  # A cffi `char *`.


class Target(NamedTuple):
    """What a kernel may ask of a device."""

    spirv_version: tuple[int, int]
    capabilities: frozenset[str]  # SPIR-V capabilities and extensions.
    features: frozenset[str]
    cooperative_matrices: tuple[CooperativeMatrix, ...]
    subgroup_size: int
    max_grid: Triple
    max_local_size: Triple
    max_invocations: int
    max_workgroup_bytes: int
    max_push_bytes: int
    max_storage_buffers: int
    max_storage_bytes: int
    max_uniform_buffers: int
    max_uniform_bytes: int
    max_allocation_bytes: int
    offset_alignment: int

    def max_bytes(self, kind: str) -> int:
        """For a "uniform" or a "storage" buffer."""
        return self.max_uniform_bytes if kind == "uniform" else self.max_storage_bytes


class Slot(NamedTuple):
    uniform: bool
    descriptors: int


class Shader(NamedTuple):
    """A module whose entry point is "main", and whose slots are bindings 0..n-1 of set 0."""

    code: bytes
    slots: tuple[Slot, ...]
    push_bytes: int
    full_subgroups: bool
    stays_in_bounds: bool  # Proven for every launch that it will get.


class Storage(Protocol):
    """Memory on the device."""

    @property
    def size(self) -> int: ...


class Region(NamedTuple):
    """One stretch of the caller's memory, which one or more arguments show."""

    size: int
    lead: int  # The kernel sees this many bytes in front of it,
    extent: int  # and this many in all. What lies behind the data starts as zeros.
    in_place: bool  # False if the kernel must work on a copy.
    writes: tuple[tuple[int, int], ...]  # The offset and size of each part that may change.
    storage: Storage | None  # None for host memory, whose address comes with each run.
    offset: int  # In the storage.
    argument: int  # One that starts where the region does.


class View(NamedTuple):
    """One descriptor."""

    region: int
    offset: int  # In the region's extent.
    size: int


class Timing(NamedTuple):
    """In seconds."""

    device: float
    submit: float
    wait: float


class Resource(Protocol):
    def close(self) -> None: ...


class Plan(Resource, Protocol):
    """All that a launch of one shape needs, kept so that repeating it allocates nothing."""

    @property
    def scratch_bytes(self) -> int: ...

    def run(self, pointers: Sequence[Pointer], grid: Triple, push: bytes) -> None:
        """Launch with one pointer for each argument. Host memory is up to date on return."""


class Backend(Resource, Protocol):
    @property
    def name(self) -> str: ...

    @property
    def target(self) -> Target: ...

    @property
    def binds_whole(self) -> bool:
        """Whether every view is its whole region, without robust buffer access."""

    @property
    def gains_from_proofs(self) -> bool:
        """Whether a shader that is known to stay in bounds runs faster."""

    @property
    def import_threshold(self) -> float:
        """Host regions of at least this size are better used in place."""

    def compile(self, shader: Shader) -> Resource: ...

    def prepare(self, pipeline: Any, regions: Sequence[Region], views: Sequence[View]) -> Plan:
        """`pipeline` is from `compile`."""
