"""The interface between the runtime and a backend. The runtime holds a lock around each call."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from vkrun.backends.descriptors import DescriptorKind
from vkrun.backends.target import Target, Triple
from vkrun.spirv.interface import TexelFormat, scalar_bytes

Pointer = Any  # A cffi `char *`.


class IndirectGrid(NamedTuple):
    """A grid that the device reads when the dispatch runs: three u32s in its memory."""

    storage: "Storage"
    offset: int

    def __contains__(self, size: object) -> bool:
        """Return False, as `0 in grid` must, since no size is known beforehand."""
        return False


# What a plan runs. Each dispatch is the number of a stage, a grid, and push constants.
Work = tuple[tuple[int, Triple | IndirectGrid, bytes], ...]


class Sampling(NamedTuple):
    """The settings of a sampler."""

    filter: str
    address: str
    is_integer: bool = False


class Texture(NamedTuple):
    """The shape and the format of an image or a texel buffer."""

    dimension: str
    arrayed: bool
    format: TexelFormat
    extent: Triple  # Its width, height and depth.
    layers: int
    is_filtered: bool = False

    @property
    def nbytes(self) -> int:
        texel = self.format.channels * scalar_bytes(self.format.element)
        return math.prod(self.extent) * self.layers * texel


class Slot(NamedTuple):
    """One binding of a shader."""

    kind: DescriptorKind
    descriptors: int
    sampling: Sampling | None = None


class Shader(NamedTuple):
    """A module whose entry point is "main", and whose slots are bindings 0..n-1 of set 0."""

    code: bytes
    slots: tuple[Slot, ...]
    push_bytes: int
    uses_subgroups: bool
    subgroup_size: int | None  # The size that its subgroups must have, if any.
    full_subgroups: bool
    stays_in_bounds: bool  # This has been proven for every launch that it will get.
    uses_addresses: bool = False  # If so, it may touch any memory.
    # The descriptors whose buffers it also reads by address. Those end its push constants.
    addressed: tuple[int, ...] = ()


class Storage(Protocol):
    """Memory on the device."""

    size: int
    pointer: Pointer  # Where the host sees it, or None if it cannot.


class Region(NamedTuple):
    """One range of the caller's memory, which one or more overlapping arguments share.

    The kernel sees `lead` bytes, then the data, and then zeros, up to `extent` bytes in all.
    """

    size: int
    lead: int
    extent: int
    in_place: bool  # False if the kernel must work on a copy.
    writes: tuple[tuple[int, int], ...]  # The offset and size of each part that may change.
    storage: Storage | None  # None for host memory, whose address comes with each run.
    offset: int  # Where the data starts in the storage.
    argument: int  # The argument whose pointer gives the address of the data.


class BoundRange(NamedTuple):
    """The bytes that one descriptor shows."""

    region: int
    offset: int  # From the start of the region's extent.
    size: int
    written: bool
    texture: Texture | None = None
    push_offset: int | None = None  # If set, it has no descriptor, and its address goes here.


class Stage(NamedTuple):
    """A pipeline from `Launcher.compile`, and the range for each of its descriptors."""

    pipeline: Any
    ranges: Sequence[BoundRange]


class Timing(NamedTuple):
    """How many seconds the parts of a launch took."""

    device: float
    submit: float
    wait: float


class Closable(Protocol):
    """An object of a backend, which its owner must close."""

    def close(self) -> None:
        """Destroy it, once the work that is queued now has run."""


class Plan(Closable, Protocol):
    """All that launches of one shape need, kept so that repeating one allocates nothing."""

    footprint: int  # About how many bytes it holds: its scratch memory, and the driver's objects.

    def run(self, pointers: Sequence[Pointer], work: Work) -> None:
        """Run with a pointer for each argument. Host memory is up to date on return."""


class Launcher(Closable, Protocol):
    """Runs one dispatch at a time on host memory. Kompute can do this much."""

    name: str
    title: str  # The name by which an error refers to it when a limit is exceeded.
    target: Target
    binds_whole: bool  # Whether every range is its whole region, without robust buffer access.
    gains_from_proofs: bool  # Whether a shader that is known to stay in bounds runs faster.
    gains_from_vector_loads: bool  # Whether it should get `spirv.passes.vector_loads`.
    import_threshold: float  # Host regions of at least this size are better used in place.

    @property
    def is_lost(self) -> bool:
        """Whether the device has failed, so that nothing will run on it again."""

    def compile(self, shader: Shader) -> Closable: ...

    def prepare(self, regions: Sequence[Region], stages: Sequence[Stage]) -> Plan:
        """Return a plan for these stages. Only a `Backend` takes several, for one submit."""


class Recording(Closable, Protocol):
    """Work that is recorded once, and replayed as a whole."""

    def add(self, plan: Any, work: Work) -> None:
        """Record a plan that has no host memory. It must stay open as long as the recording."""

    def copy(self, to: Any, to_offset: int, origin: Any, origin_offset: int, size: int) -> None:
        """Record a copy between two storages."""

    def end(self) -> None: ...

    def replay(self) -> None:
        """Queue the recorded work."""

    def measure(self) -> float:
        """Replay a timed recording, wait, and return the seconds that the device took."""


class Backend(Launcher, Protocol):
    """A launcher with device memory, a queue, recordings and timestamps.

    Everything happens in the order of the calls. Work on device memory alone is only queued.
    """

    def allocate(self, size: int, host_visible: bool) -> Storage:
        """Return storage with undefined contents. With `host_visible`, it has a pointer."""

    def address_of(self, memory: Any) -> int:
        """Return the device address of a storage."""

    def free(self, memory: Any) -> None: ...

    def write(self, to: Any, offset: int, source: Pointer, size: int) -> None:
        """Copy from the host to a storage. The source may be reused on return."""

    def read(self, to: Pointer, origin: Any, offset: int, size: int) -> None:
        """Copy from a storage to the host, and wait until the data is there."""

    def copy(self, to: Any, to_offset: int, origin: Any, origin_offset: int, size: int) -> None:
        """Queue a copy between two ranges of storage, which may overlap."""

    def fill(self, to: Any, offset: int, size: int, pattern: bytes) -> None:
        """Fill a range with a pattern of 1, 2 or 4 bytes."""

    def has_queued_work(self) -> bool: ...

    def finish(self) -> None:
        """Wait for all queued work."""

    def record(self, timed: bool) -> Recording: ...

    def measure(self, plan: Any, pointers: Sequence[Pointer], work: Work) -> Timing:
        """Run a plan with timestamps around its dispatches, and wait for it."""
