"""Shadow memory: a cell of stamps for each piece of the memory that can be raced for.

A cell has two words for each kind of access that matters there. For writes they are the latest
stamp and a hash of its value. For the others they are the stamps of the first and the last
invocation since the latest barrier: whoever races with any of them races with one of these two.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from vkrun.devtools.capture.snapshot import has_other_addresses
from vkrun.instruments.sanitizer.check import Inspection
from vkrun.instruments.sanitizer.code import ROW, CheckedCode
from vkrun.instruments.sanitizer.extents import extent_of, layout_of_root
from vkrun.runtime.arguments.memref import Span
from vkrun.runtime.arguments.parameters import parameters_for
from vkrun.runtime.launch.interception import Launch
from vkrun.runtime.launch.placement import Group, group_overlaps
from vkrun.spirv.analysis.accesses import Access
from vkrun.spirv.generated_grammar import Decoration

CONFLICTS = {
    "write": ("write", "read", "atomic", "atomic load", "merge"),
    "read": ("write", "atomic"),
    "atomic": ("write", "read"),
    "atomic load": ("write",),
    "merge": ("write",),
}
_LARGEST_GRANULE = 16
_SHARED = "shared"  # The key of all the buffers that another binding or an address may reach too.


class Sharing(NamedTuple):
    """All that the code depends on of how a launch's arguments overlap."""

    watched: frozenset[int]  # The arguments whose memory something writes.
    shared: frozenset[int]
    alignment: int  # Of the distances between those that overlap.


def groups_of(launch: Launch, spans: Sequence[Span]) -> list[Group]:
    """Those that are written. An image is a copy, so it overlaps nothing."""
    program = launch.program
    parameters = parameters_for(program.name, program.parameters, len(launch.spans))
    if not has_other_addresses(launch):
        spans = launch.spans
    written = [each.written for each in parameters] + [True] * (len(spans) - len(parameters))
    images = [n for n, each in enumerate(parameters) if each.binding and each.binding.image]
    apart = [span._replace(size=0) if n in images else span for n, span in enumerate(spans)]
    return [
        group._replace(size=group.size or spans[group.members[0][0]].size)
        for group in group_overlaps(apart, written)
        if any(written[index] for index, _ in group.members)
    ]


def sharing_of(launch: Launch, groups: Sequence[Group]) -> Sharing:
    count, has_addresses = len(launch.spans), launch.program.uses_addresses
    members = [
        (x, len(group.members) > 1) for group in groups for x in group.members if x[0] < count
    ]
    return Sharing(
        frozenset(index for (index, _), _ in members),
        frozenset(index for (index, _), overlaps in members if overlaps or has_addresses),
        math.gcd(_LARGEST_GRANULE, *(offset for (_, offset), _ in members)),
    )


class Shadow:
    """The form of the cells for one variable, or for several that may be the same memory."""

    def __init__(self, code: CheckedCode, accesses: Sequence[Access], alignment: int) -> None:
        self.space = accesses[0].space
        kinds = {access.kind for access in accesses}
        # Workgroup memory needs its writes in any case, to tell what has been written.
        always = ("write", "atomic", "merge") if self.space == "workgroup" else ("write",)
        kept = [x for x in CONFLICTS if x in kinds and (x in always or kinds & {*CONFLICTS[x]})]
        self.words = {kind: 2 * position for position, kind in enumerate(kept)}
        self.cell_words, self.granule = 2 * len(kept), 1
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


class Shadows:
    """Those of one instrumented module."""

    def __init__(self, code: CheckedCode, sharing: Sharing) -> None:
        self._code, self._sharing = code, sharing
        accesses = defaultdict(list)
        for access in code.accesses:
            if (key := self._key_of(access)) is not None:
                accesses[key].append(access)
        self._by_key = {
            key: Shadow(code, each, sharing.alignment if key == _SHARED else _LARGEST_GRANULE)
            for key, each in accesses.items()
        }

    def of(self, access: Access) -> Shadow | None:
        return self._by_key.get(self._key_of(access))

    def of_row(self, row: int) -> Shadow | None:
        for binding, arguments in self._code.arguments.values():
            if row in arguments:
                return self._by_key.get(self._key_of_binding(arguments, bool(binding.image)))
        return self._by_key.get(_SHARED)

    def _key_of(self, access: Access) -> Hashable:
        code, root = self._code, access.path.variable
        if access.space == "address":
            return _SHARED
        if access.space == "workgroup" and code.is_variable(root):
            is_block = code.module.has(code.module.pointee(root), Decoration.Block)
            return "blocks" if is_block else root  # Blocks are views of one memory.
        if access.space == "image" and root not in code.arguments and access.writes:
            code.notes["writes an image that is passed to a function, where races are not seen"] = (
                None
            )
        if root not in code.arguments:
            return None
        return self._key_of_binding(code.arguments[root][1], access.space == "image")

    def _key_of_binding(self, arguments: range, is_image: bool) -> Hashable:
        if self._sharing.shared.intersection(arguments) and not is_image:
            return _SHARED
        return arguments if self._sharing.watched.intersection(arguments) else None

    def lay_out(self, inspection: Inspection, groups: Sequence[Group]) -> None:
        """Small ones come first, so that only the largest are cut if the log is full."""
        for members, _, _, size in sorted(groups, key=lambda group: group.size):
            shadows = [self.of_row(row) for row, _ in members]
            shadow = next(filter(None, shadows), None)
            if shadow is None or not shadow.cell_words:
                continue
            if shadow.space == "image":
                size = _texels_in(self._code, inspection, members[0][0])
            cells = min(needed := -(-size // shadow.granule), inspection.room // shadow.cell_words)
            start = inspection.extend(cells * shadow.cell_words)
            for row, offset in members:
                skipped = min(offset // shadow.granule, cells)
                inspection.rows[row, ROW.shadow] = start + skipped * shadow.cell_words
                inspection.rows[row, ROW.cells] = cells - skipped
            if cells < needed:
                _, what = inspection.argument(members[0][0])
                share = f"only {100 * cells // needed}% of {what}"
                inspection.notes.append(f"has too much memory: {share} fits in the shadow")


def _texels_in(code: CheckedCode, inspection: Inspection, row: int) -> int:
    [image] = {binding.image for binding, rows in code.arguments.values() if row in rows}
    return math.prod(inspection.spans[row].shape[: len(image.axes) if image else 0])
