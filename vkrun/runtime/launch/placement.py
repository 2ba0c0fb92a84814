"""Deciding where each argument's bytes lie while the kernel runs.

Arguments that overlap, with one of them written, form one region, so that the kernel sees one
memory. A descriptor can start only at an aligned offset and cover only whole words; the module is
adjusted for the difference. The bytes that are bound in front of a region are its lead.
"""

from collections.abc import Sequence
from typing import NamedTuple

from vkrun.backends.protocol import BoundRange, Launcher, Region, Storage
from vkrun.base.errors import InputError, UnsupportedError
from vkrun.base.integers import round_up
from vkrun.base.overlaps import OverlapGroup
from vkrun.runtime.arguments.parameters import label
from vkrun.runtime.arguments.textures import texture_of
from vkrun.runtime.launch.sequence import LaunchSequence
from vkrun.spirv.interface import NO_SET, Binding
from vkrun.spirv.kernel import KernelModule
from vkrun.spirv.passes.index_clamping import LAST_BOUND_ELEMENT, spare_bytes
from vkrun.spirv.passes.normalization import Adjustment

# An index out of bounds is clamped to the offset _FAR. That does not wrap around in 32 signed bits,
# and lies past the end of every region that has a lead, so the driver drops the access.
_FAR, _LARGEST_WITH_LEAD = 3 << 29, 1 << 30
# From this size on, compiling a buffer's length into the kernel pays for the extra pipeline.
_WORTH_A_CONSTANT = 64 << 10
_PLAIN_ALIGNMENT = 16  # Enough for any texel, and for what a pointer usually promises.


Group = OverlapGroup[Storage | None]


class KernelPlacement(NamedTuple):
    """The ranges that one kernel binds, and the changes that its module needs for them."""

    ranges: list[BoundRange]  # One for each argument.
    adjustments: tuple[Adjustment, ...]  # One for each binding.
    has_lead: bool


class _BoundArgument(NamedTuple):
    """An argument of one kernel, inside a group."""

    stage: int
    position: int  # Among the kernel's arguments.
    binding: Binding
    offset: int  # From the start of the group.
    size: int


def place(
    sequence: LaunchSequence, groups: Sequence[Group], launcher: Launcher, allow_leads: bool
) -> tuple[list[Region], list[KernelPlacement]]:
    """Return a region for each group, and a placement for each kernel of the sequence.

    With `allow_leads`, large host memory at a misaligned address is used in place all the same.
    """
    alignment, whole = launcher.target.offset_alignment, launcher.binds_whole
    regions: list[Region] = []
    placed: list[dict[int, tuple[Binding, BoundRange, Adjustment]]] = [{} for _ in sequence.uses]
    for group, users in zip(groups, _arguments_of(groups, sequence), strict=True):
        region = _region(group, users, sequence, launcher, allow_leads)
        by_stage: dict[int, list[_BoundArgument]] = {}
        for user in users:
            by_stage.setdefault(user.stage, []).append(user)
        for stage, position, binding, offset, size in users:
            if binding.image or binding.set == NO_SET:
                bound = _without_descriptor(sequence, stage, position, len(regions), offset)
                change = _format_to_declare(binding, bound, launcher)
                placed[stage][position] = binding, bound, change
                continue
            shift = offset if whole else (region.lead + offset) % alignment
            seen = region.extent - shift if whole else _padded_size(binding, size)
            bound = BoundRange(
                len(regions), region.lead + offset - shift, shift + seen, binding.written
            )
            limit = _limit(binding, seen, region.lead, whole)
            ends = ((x.offset, x.offset + _padded_size(x.binding, x.size)) for x in by_stage[stage])
            overlapping = sum(whole or (a < offset + seen and offset < b) for a, b in ends)
            change = Adjustment(shift, _surplus(binding, size, seen), limit, overlapping > 1)
            placed[stage][position] = binding, bound, change
        regions.append(region)
    placements = []
    for use, arguments in zip(sequence.uses, placed, strict=True):
        ordered = [arguments[position] for position in range(len(arguments))]
        ranges = [bound for _, bound, _ in ordered]
        changes = _by_binding([(binding, change) for binding, _, change in ordered])
        places = [(binding.set, binding.binding) for binding in use.program.entry.bindings]
        adjustments = tuple(changes.get(place, Adjustment()) for place in places)
        placements.append(
            KernelPlacement(ranges, adjustments, any(regions[each.region].lead for each in ranges))
        )
    return regions, placements


def clamped_to_ranges(kernel: KernelModule, placement: KernelPlacement) -> KernelPlacement | None:
    """Return a placement in which no index can leave its range, if each range is a plain array."""
    changes = []
    if len(kernel.entry.bindings) != len(placement.ranges):
        return None
    for binding, bound, change in zip(
        kernel.entry.bindings, placement.ranges, placement.adjustments, strict=True
    ):
        last, needed = binding.last_array, binding.min_size + binding.stride
        if last is None or len(binding.variables) > 1 or bound.size - change.shift < needed:
            return None
        limit = LAST_BOUND_ELEMENT if last.length is None else last.length - 1
        changes.append(change._replace(limit=limit))
    return placement._replace(adjustments=tuple(changes))


def _format_to_declare(binding: Binding, bound: BoundRange, launcher: Launcher) -> Adjustment:
    """Return the format to give a storage image, if the device cannot read one without any."""
    is_open = binding.kind.startswith("storage") and binding.image and not binding.image.format
    can_read = "shaderStorageImageReadWithoutFormat" in launcher.target.features
    if bound.texture and is_open and binding.read and not can_read:
        return Adjustment(texels=bound.texture.format)
    return Adjustment()


def _without_descriptor(
    sequence: LaunchSequence, stage: int, position: int, region: int, offset: int
) -> BoundRange:
    """Return the range of an image, which is copied from there, or of a pointer's target."""
    use = sequence.uses[stage]
    parameter, span = use.parameters[position], sequence.spans[use.arguments[position]]
    binding = parameter.binding
    assert binding is not None
    bound = BoundRange(region, offset, span.size, binding.written)
    what = label(position, parameter)
    if binding.image is None:
        if offset % use.program.address_alignment:
            raise InputError(
                f"{what} starts {offset} bytes into another argument, and the kernel counts on "
                f"multiples of {use.program.address_alignment}: lower its buffer_reference_align"
            )
        return bound._replace(push_offset=binding.binding)
    if offset % _PLAIN_ALIGNMENT:
        raise InputError(f"{what} starts inside another argument: pass a copy of one")
    samplers, is_apart = use.program.samplers, binding.kind == "sampled_image"
    is_filtered = any(
        samplers[each.set, each.binding].filter == "linear"
        for each in use.program.entry.bindings
        if (each is binding and "sampler" in each.kind)
        or (is_apart and each.kind == "sampler" and binding.image.sampled[0] == "f")
    )
    return bound._replace(
        texture=texture_of(binding.image, span, what)._replace(is_filtered=is_filtered)
    )


def _arguments_of(groups: Sequence[Group], sequence: LaunchSequence) -> list[list[_BoundArgument]]:
    users: list[list[_BoundArgument]] = [[] for _ in groups]
    homes = {i: (n, offset) for n, group in enumerate(groups) for i, offset in group.members}
    for stage, use in enumerate(sequence.uses):
        for position, parameter in enumerate(use.parameters):
            assert parameter.binding is not None
            index = use.arguments[position]
            (group, offset), size = homes[index], sequence.spans[index].size
            users[group].append(_BoundArgument(stage, position, parameter.binding, offset, size))
    return users


def _refuse_overlapping_images(users: list[_BoundArgument], sequence: LaunchSequence) -> None:
    """Raise if a written image overlaps another output, which storing it back would undo."""
    for user in users:
        if user.binding.image and user.binding.written:
            outputs = [x for x in users if x.stage == user.stage and x.binding.written]
            if len(outputs) > 1:
                parameters = sequence.uses[user.stage].parameters
                first, second, *_ = (label(x.position, parameters[x.position]) for x in outputs)
                raise InputError(f"{first} overlaps {second}, and one is an image: pass a copy")


def _region(
    group: Group,
    users: list[_BoundArgument],
    sequence: LaunchSequence,
    launcher: Launcher,
    allow_leads: bool,
) -> Region:
    _refuse_overlapping_images(users, sequence)
    end = max(user.offset + _padded_size(user.binding, user.size) for user in users)
    lead = group.start % launcher.target.offset_alignment
    if group.storage is None:
        may_lead = allow_leads and group.size <= _LARGEST_WITH_LEAD
        in_place = group.size >= launcher.import_threshold and (may_lead or not lead)
    else:
        in_place = not lead
    in_place &= end == group.size and lead % 4 == 0
    if any(user.binding.image or user.binding.set == NO_SET for user in users):
        in_place &= group.storage is not None and not group.start % _PLAIN_ALIGNMENT
    if group.storage and all(user.binding.set == NO_SET for user in users):
        # A pointer needs no descriptor, so it gets the true address if the kernel can use that.
        needed = max(sequence.uses[user.stage].program.address_alignment for user in users)
        in_place, lead = not group.start % needed, 0
    lead *= in_place
    spare = max(spare_bytes(user.binding) for user in users) if launcher.binds_whole else 0
    extent = lead + end if in_place else round_up(end + spare, 4)
    writes = tuple({(user.offset, user.size) for user in users if user.binding.written})
    offset = 0 if group.storage is None else group.start
    first = next(index for index, start in group.members if not start)
    return Region(group.size, lead, extent, in_place, writes, group.storage, offset, first)


def _limit(binding: Binding, bound: int, lead: int, whole: bool) -> int | None:
    """Return the index to clamp to, if robust buffer access would not protect other memory."""
    last = binding.last_array
    if not (whole or (lead and binding.written)):
        return None
    if last and len(binding.variables) > 1:
        raise UnsupportedError("a buffer is declared with several types")
    if last is None or binding.block is None:
        return 0  # No array ends the block, so any limit will do to turn the clamping on.
    if not whole:
        return _FAR // last.stride  # A negative index would reach the lead, which is not ours.
    if last.length is None and bound < _WORTH_A_CONSTANT:
        return LAST_BOUND_ELEMENT
    return (bound - binding.block.members[-1].offset) // last.stride - 1


def _padded_size(binding: Binding, size: int) -> int:
    """Return the size to bind. Drivers drop a partial word or element, and take no empty range."""
    if binding.stride:
        size = binding.min_size + round_up(max(size - binding.min_size, 0), binding.stride)
    return round_up(size, 4) or 4


def _surplus(binding: Binding, size: int, bound: int) -> int:
    """Return how many elements of padding the length of the kernel's array would include."""
    if not (binding.measured and binding.stride):
        return 0
    given = -(-max(size - binding.min_size, 0) // binding.stride)
    return (bound - binding.min_size) // binding.stride - given


def _by_binding(changes: list[tuple[Binding, Adjustment]]) -> dict[tuple[int, int], Adjustment]:
    """Return one adjustment for each binding, on which all the buffers of an array must agree."""
    merged: dict[tuple[int, int], Adjustment] = {}
    for binding, change in changes:
        first = merged.setdefault((binding.set, binding.binding), change)
        if first.texels != change.texels:
            raise UnsupportedError(
                f"the images of set {binding.set} binding {binding.binding} differ in format, "
                "and this device reads an array of images only in one: convert them"
            )
        differs = first._replace(aliased=change.aliased) != change
        if differs or (change.surplus and len(binding.variables) > 1):
            raise UnsupportedError(
                f"the buffers of set {binding.set} binding {binding.binding} need different "
                "padding or offsets; pass whole, separate arrays"
            )
        if change.aliased:
            merged[binding.set, binding.binding] = change
    return merged
