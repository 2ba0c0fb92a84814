"""Which bytes a dispatch has touched, and how."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from numpy import int64
    from numpy.typing import NDArray

READS, WRITES = ("read", "atomic load"), ("write", "atomic")


class AccessSite(NamedTuple):
    """A source line, and the least range that holds all its accesses of one kind."""

    kind: str
    start: int
    end: int
    file: str
    line: int


class Footprint(NamedTuple):
    """The accesses to one piece of memory. Offsets are in bytes from its start."""

    # For each kind of access, the runs of bytes in order. Each row is a start and an end.
    runs: Mapping[str, "NDArray[int64]"]
    sites: Sequence[AccessSite]
