"""Finding the arguments of a launch that share memory."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

S_co = TypeVar("S_co", covariant=True)


class ByteRange(Protocol[S_co]):
    """Some bytes of a storage. Ranges can overlap only if their storage is the same object."""

    @property
    def storage(self) -> S_co: ...

    @property
    def start(self) -> int: ...

    @property
    def size(self) -> int: ...


class OverlapGroup(NamedTuple, Generic[S_co]):
    """Ranges that share memory, and the bytes that they cover together."""

    members: tuple[tuple[int, int], ...]  # The index of each, and its offset from `start`.
    storage: S_co
    start: int
    size: int


def group_overlaps(
    ranges: Sequence[ByteRange[S_co]], written: Sequence[bool]
) -> list[OverlapGroup[S_co]]:
    """Put every range into a group, and return the groups in the order of their first members.

    Ranges that overlap share a group only if one of them is written. Otherwise nothing can show
    that they are the same memory.
    """
    clusters: list[list[int]] = []
    space = end = 0
    for owner, start, index in sorted([(id(x.storage), x.start, i) for i, x in enumerate(ranges)]):
        size = ranges[index].size
        if not size:
            clusters.insert(0, [index])
        elif owner == space and start < end:
            clusters[-1].append(index)
            end = max(end, start + size)
        else:
            clusters.append([index])
            space, end = owner, start + size
    groups = []
    for cluster in clusters:
        if len(cluster) > 1 and any(written[index] for index in cluster):
            first = ranges[cluster[0]]
            members = tuple([(i, ranges[i].start - first.start) for i in sorted(cluster)])
            size = max([offset + ranges[index].size for index, offset in members])
            groups.append(OverlapGroup(members, first.storage, first.start, size))
        else:
            for index in cluster:
                alone = ranges[index]
                groups.append(OverlapGroup(((index, 0),), alone.storage, alone.start, alone.size))
    return sorted(groups)
