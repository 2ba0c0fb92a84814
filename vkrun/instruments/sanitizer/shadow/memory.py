"""Shadow memory: the last accesses of each granule of the memory on which invocations may race.

An access is kept as a stamp, which says who made it and when (see `clocks`). The cell of a granule
has two words for each kind of access that matters there. For writes they are the latest stamp and
a hash of its value. For the others they are the stamps of the first and the last invocation since
the latest barrier: whoever races with any of them races with one of these two.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from vkrun.base.overlaps import OverlapGroup, group_overlaps
from vkrun.instruments.sanitizer.check import CheckedDispatch
from vkrun.instruments.sanitizer.checked_code import ROW, CheckedCode
from vkrun.instruments.sanitizer.extents import extent_of, layout_of_root
from vkrun.instruments.sanitizer.shadow.updates import updates_in
from vkrun.instruments.settings import DispatchSettings, KernelMemory, may_leave_arguments
from vkrun.spirv.analysis.accesses import Access
from vkrun.spirv.generated_grammar import Decoration
from vkrun.spirv.kernel import KernelModule

# For each kind of access, the kinds that it can race with. A merge stores a part of a word.
CONFLICTS = {
    "write": ("write", "read", "atomic", "atomic load", "merge"),
    "read": ("write", "atomic"),
    "atomic": ("write", "read"),
    "atomic load": ("write",),
    "merge": ("write",),
}
_LARGEST_GRANULE, _MAX_PASSES = 16, 1024
_DISTANCE_OF_ORIGINS = 12  # So the first few words of the first few buffers have distinct numbers.
_SHARED = "shared"  # The key of all the buffers that another binding or an address may reach too.


class Aliasing(NamedTuple):
    """How the arguments of a dispatch overlap, as far as the checked code depends on that."""

    watched: frozenset[int]  # The arguments whose memory something writes.
    shared: frozenset[int]  # Those of them that another binding or an address may reach too.
    alignment: int  # Of the distances between those that overlap.


def written_groups(
    kernel: KernelModule, settings: DispatchSettings, memory: Sequence[KernelMemory]
) -> list[OverlapGroup[object]]:
    """Return each group of overlapping memory that the dispatch may write."""
    memory = memory if may_leave_arguments(kernel, settings) else settings.arguments
    written = [each.is_written for each in memory]
    # An image is a copy, so it overlaps nothing.
    apart = [x._replace(size=0) if x.binding and x.binding.image else x for x in memory]
    return [
        group._replace(size=group.size or memory[group.members[0][0]].size)
        for group in group_overlaps(apart, written)
        if any(written[index] for index, _ in group.members)
    ]


def aliasing_of(
    groups: Sequence[OverlapGroup[object]], argument_count: int, has_addresses: bool
) -> Aliasing:
    members = [
        (index, offset, has_addresses or len(group.members) > 1)
        for group in groups
        for index, offset in group.members
        if index < argument_count
    ]
    return Aliasing(
        frozenset(index for index, _, _ in members),
        frozenset(index for index, _, is_shared in members if is_shared),
        math.gcd(_LARGEST_GRANULE, *(offset for _, offset, _ in members)),
    )


class Shadow:
    """The form of the cells for one variable, or for several that may be the same memory."""

    def __init__(self, code: CheckedCode, accesses: Sequence[Access], alignment: int) -> None:
        self.space = accesses[0].space
        kinds = {access.kind for access in accesses}
        # Workgroup memory needs its writes in any case, to tell what has been written.
        always = ("write", "atomic", "merge") if self.space == "workgroup" else ("write",)
        kept = [x for x in CONFLICTS if x in kinds and (x in always or kinds & {*CONFLICTS[x]})]
        self.words = {kind: 2 * position for position, kind in enumerate(kept)}  # In a cell.
        # A finding names its element by the cell, even in workgroup memory that is only read.
        self.cell_words = max(2 * len(kept), self.space == "workgroup")
        self.granule = 1  # How many bytes or texels one cell stands for.
        if self.space != "image":
            extents = [extent_of(code, access) for access in accesses]
            # An address may have been made of any number that is aligned as its scalars are.
            pointed = (
                x for x, access in zip(extents, accesses, strict=True) if access.space == "address"
            )
            sizes = (size for extent in pointed for _, size in extent.scalars)
            self.granule = math.gcd(alignment, *(x.granule for x in extents), *sizes)
        self.start = 0  # In the slab, for workgroup memory.
        if self.space == "workgroup":
            size = max(layout_of_root(code, access.path.variable).size for access in accesses)
            self.start = code.reserve_in_slab(-(-size // self.granule) * self.cell_words)


class ShadowWindow(NamedTuple):
    """The cells in the log for some overlapping memory. Each pass gives them another part."""

    shadow: Shadow
    start: int
    cells: int
    skipped: dict[int, int]  # For each row of that memory, how many cells lie in front of it.

    def move_to(self, dispatch: CheckedDispatch, number: int) -> None:
        """Fill in the rows for the pass with this number."""
        for row, skipped in self.skipped.items():
            first = (number * self.cells - skipped) % 2**32
            dispatch.rows[row, [ROW.shadow, ROW.cells, ROW.first_cell]] = (
                self.start,
                self.cells,
                first,
            )


class Shadows:
    """The shadow of each piece of memory that a checked kernel can race for."""

    def __init__(self, code: CheckedCode, aliasing: Aliasing) -> None:
        self._code, self._aliasing = code, aliasing
        updates, accesses = [*updates_in(code)], defaultdict(list)
        self._needless = {id(load.instruction) for load, _ in updates}
        self.updating_stores = {id(store.instruction) for _, store in updates}
        for access in code.accesses:
            if (key := self._key_of(access)) is not None:
                accesses[key].append(access)
        self._by_key = {
            key: Shadow(code, each, aliasing.alignment if key == _SHARED else _LARGEST_GRANULE)
            for key, each in accesses.items()
        }

    def of(self, access: Access) -> Shadow | None:
        return self._by_key.get(self._key_of(access))

    def of_row(self, row: int) -> Shadow | None:
        """Return the shadow of a row in the log's table of memory, or None if it needs none."""
        for binding, arguments in self._code.arguments.values():
            if row in arguments:
                return self._by_key.get(self._key_of_binding(arguments, bool(binding.image)))
        return self._by_key.get(_SHARED)

    def _key_of(self, access: Access) -> Hashable:
        code, root = self._code, access.path.variable
        if id(access.instruction) in self._needless:
            return None
        if access.space == "address":
            return _SHARED
        if access.space == "workgroup" and code.is_variable(root):
            is_block = code.module.has(code.module.pointee(root), Decoration.Block)
            return "blocks" if is_block else root  # Blocks are views of one memory.
        if access.space == "image" and root not in code.arguments and access.writes:
            code.note_unchecked(
                "writes an image that is passed to a function, where races are not seen"
            )
        if root not in code.arguments:
            return None
        return self._key_of_binding(code.arguments[root][1], access.space == "image")

    def _key_of_binding(self, arguments: range, is_image: bool) -> Hashable:
        if self._aliasing.shared.intersection(arguments) and not is_image:
            return _SHARED
        return arguments if self._aliasing.watched.intersection(arguments) else None

    def lay_out(
        self, dispatch: CheckedDispatch, groups: Sequence[OverlapGroup[object]]
    ) -> tuple[int, list[ShadowWindow]]:
        """Allot the shadows. Return how many passes it takes to cover them, and the windows."""
        wanted = []
        for number, (members, _, _, size) in enumerate(groups):
            for row, offset in members:
                dispatch.rows[row, ROW.origin] = _DISTANCE_OF_ORIGINS * number + offset // 4
            shadow = next(filter(None, (self.of_row(row) for row, _ in members)), None)
            if shadow and shadow.cell_words:
                size = (
                    _texels_in(dispatch.memory[members[0][0]]) if shadow.space == "image" else size
                )
                wanted.append((shadow, members, -(-size // shadow.granule)))
        spare = max(dispatch.room - sum(shadow.cell_words for shadow, _, _ in wanted), 1)
        passes = -(-sum(shadow.cell_words * cells for shadow, _, cells in wanted) // spare) or 1
        if passes > _MAX_PASSES:
            dispatch.unchecked.append("has too much memory for its shadow")
            return 1, []
        windows = []
        for shadow, members, needed in wanted:
            cells = -(-needed // passes)
            skipped = {row: offset // shadow.granule for row, offset in members}
            windows.append(
                ShadowWindow(shadow, dispatch.extend(cells * shadow.cell_words), cells, skipped)
            )
        return passes, windows


def _texels_in(memory: KernelMemory) -> int:
    image = memory.binding and memory.binding.image
    return math.prod(memory.shape[: len(image.axes) if image else 0])
