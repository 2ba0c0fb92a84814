"""Where each argument's bytes stand while the kernel runs.

Arguments that overlap, with one of them written, form one region, so that the kernel sees one
memory. A descriptor can start only at an aligned offset and cover only whole words; the module is
adjusted for the difference.
"""

from collections.abc import Sequence
from typing import NamedTuple

from vkrun.backends.protocol import Backend, Region, Storage, View
from vkrun.base.errors import UnsupportedError
from vkrun.base.integers import round_up
from vkrun.runtime.memref import Span
from vkrun.spirv.interface import Binding
from vkrun.spirv.passes.confine import LAST_BOUND_ELEMENT, spare_bytes
from vkrun.spirv.passes.normalize import Adjustment

# No offset up to here wraps around in 32 signed bits, and no region with a lead reaches it.
_FAR, _LARGEST_WITH_LEAD = 3 << 29, 1 << 30
# From this size, a pipeline for the exact length is worth more than reading it at each access.
_WORTH_A_CONSTANT = 64 << 10


class Group(NamedTuple):
    """Arguments that share memory."""

    members: tuple[tuple[int, int], ...]  # The index of each, and its offset from `start`.
    storage: Storage | None
    start: int
    size: int


class Placement(NamedTuple):
    regions: list[Region]
    views: list[View]
    adjustments: tuple[Adjustment, ...]  # One for each binding.


def group_overlaps(spans: Sequence[Span], written: Sequence[bool]) -> list[Group]:
    """In the order of their first arguments."""
    clusters: list[list[int]] = []
    space = end = 0
    for owner, start, index in sorted([(id(s[0]), s[1], i) for i, s in enumerate(spans)]):
        size = spans[index][2]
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
            storage, start = spans[cluster[0]][:2]
            members = tuple((index, spans[index][1] - start) for index in sorted(cluster))
            size = max(offset + spans[index][2] for index, offset in members)
            groups.append(Group(members, storage, start, size))
        else:
            groups += [Group(((index, 0),), *spans[index][:3]) for index in cluster]
    return sorted(groups)


def place(
    bindings: Sequence[Binding],
    sizes: Sequence[int],
    groups: Sequence[Group],
    backend: Backend,
    allow_leads: bool,
) -> Placement:
    """`bindings` and `sizes` have an item for each argument.

    With `allow_leads`, large host memory at a misaligned address is used in place all the same.
    """
    alignment, whole = backend.target.offset_alignment, backend.binds_whole
    regions: list[Region] = []
    views: dict[int, View] = {}
    adjustments: dict[int, Adjustment] = {}
    for group in groups:
        padded = {index: _padded_size(bindings[index], sizes[index]) for index, _ in group.members}
        end = max(offset + padded[index] for index, offset in group.members)
        lead = group.start % alignment
        if group.storage is None:
            may_lead = allow_leads and group.size <= _LARGEST_WITH_LEAD
            in_place = group.size >= backend.import_threshold and (may_lead or not lead)
        else:
            in_place = not lead
        in_place &= end == group.size and lead % 4 == 0
        lead *= in_place
        spare = max(spare_bytes(bindings[index]) for index in padded) if whole else 0
        extent = lead + end if in_place else round_up(end + spare, 4)
        for index, offset in group.members:
            shift = offset if whole else (lead + offset) % alignment
            view = View(
                len(regions), lead + offset - shift, extent if whole else shift + padded[index]
            )
            surplus = _surplus(bindings[index], sizes[index], view.size - shift)
            limit = _limit(bindings[index], view.size - shift, lead, whole)
            views[index] = view
            adjustments[index] = Adjustment(shift, surplus, limit, aliased=len(padded) > 1)
        writes = {(offset, sizes[i]) for i, offset in group.members if bindings[i].written}
        offset = 0 if group.storage is None else group.start
        first = next(index for index, start in group.members if not start)
        regions.append(
            Region(group.size, lead, extent, in_place, tuple(writes), group.storage, offset, first)
        )
    ordered = [views[index] for index in range(len(sizes))]
    return Placement(regions, ordered, _by_binding(bindings, adjustments))


def _limit(binding: Binding, bound: int, lead: int, whole: bool) -> int | None:
    """Where an index must stop, if robust buffer access alone would not keep it in the argument."""
    last = binding.last_array
    if not (whole or (lead and binding.written)):
        return None
    if last and len(binding.variables) > 1:
        raise UnsupportedError("a buffer is declared with several types")
    if last is None or binding.block is None:
        return 0  # Every array has a fixed size, and is confined by that.
    if not whole:
        return _FAR // last.stride  # A negative index would reach the lead, which is not ours.
    if last.length is None and bound < _WORTH_A_CONSTANT:
        return LAST_BOUND_ELEMENT
    return (bound - binding.block.members[-1].offset) // last.stride - 1


def _padded_size(binding: Binding, size: int) -> int:
    """Drivers drop a partial word or element, and take no empty range."""
    if binding.stride:
        size = binding.min_size + round_up(max(size - binding.min_size, 0), binding.stride)
    return round_up(size, 4) or 4


def _surplus(binding: Binding, size: int, bound: int) -> int:
    if not (binding.measured and binding.stride):
        return 0
    given = -(-max(size - binding.min_size, 0) // binding.stride)
    return (bound - binding.min_size) // binding.stride - given


def _by_binding(
    bindings: Sequence[Binding], adjustments: dict[int, Adjustment]
) -> tuple[Adjustment, ...]:
    merged: dict[tuple[int, int], Adjustment] = {}
    for index, binding in enumerate(bindings):
        change = adjustments[index]
        first = merged.setdefault((binding.set, binding.binding), change)
        if first[:3] != change[:3] or (change.surplus and len(binding.variables) > 1):
            raise UnsupportedError(
                f"the buffers of set {binding.set} binding {binding.binding} need different "
                "padding or offsets; pass whole, separate arrays"
            )
        merged[binding.set, binding.binding] = first._replace(
            aliased=first.aliased or change.aliased
        )
    return tuple(merged.values())
