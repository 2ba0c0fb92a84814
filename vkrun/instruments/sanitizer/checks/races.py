"""The check for data races and for reads of unwritten workgroup memory, through shadow memory."""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator

from vkrun.base.errors import counted, printable
from vkrun.instruments.findings import Finding
from vkrun.instruments.sanitizer.check import Check, CheckedDispatch, LogWords
from vkrun.instruments.sanitizer.checked_code import ROW, CheckedCode, VisitedAccess
from vkrun.instruments.sanitizer.counters import Failure, FailureCounters
from vkrun.instruments.sanitizer.extents import (
    MAX_SCALARS,
    Extent,
    extent_of,
    index_at,
    layout_of_root,
)
from vkrun.instruments.sanitizer.ordering import DOMAINS, with_log_ordered
from vkrun.instruments.sanitizer.shadow.clocks import Clock
from vkrun.instruments.sanitizer.shadow.memory import CONFLICTS, Shadow, Shadows
from vkrun.instruments.sanitizer.shadow.release_acquire import (
    RELEASE_BITS,
    ReleaseAcquire,
    has_release_and_acquire,
)
from vkrun.spirv.analysis.accesses import Access, Located
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.words import Truth, Word

_KINDS = list(CONFLICTS)
# The second word of a write has these bits of its value's hash, and the rest of its stamp's.
_VALUE_BITS = 0xFFFFC000
_SCRATCH_CELLS, _LARGEST_CELL = 64, 16  # An access that is not valid goes to a scratch cell.


def _site_of(access: Access) -> Hashable:
    return access.source, access.space == "address" or access.path.variable, access.kind


class RaceCheck(Check):
    """Reports two conflicting accesses that nothing orders, in whichever order they ran.

    Each access leaves its stamp in the shadow, and then looks at the stamps of the others. So one
    of any two sees both.
    """

    def __init__(self, code: CheckedCode, shadows: Shadows, subgroup_size: int) -> None:
        self._code, self._shadows, self._subgroup_size = code, shadows, subgroup_size
        self._races, self._unwritten = FailureCounters[Access](code), FailureCounters[Access](code)
        self._possible_races = FailureCounters[None](code)
        self._scratch = code.reserve(_SCRATCH_CELLS * _LARGEST_CELL)
        # By the kind of memory and of access. A stamp has its position there, from 1 on.
        self._sites: dict[tuple[int, str], dict[Hashable, tuple[int, Access]]] = defaultdict(dict)
        for access in code.accesses:
            if shadows.of(access):
                sites = self._sites[DOMAINS[access.space], access.kind]
                sites.setdefault(_site_of(access), (len(sites) + 1, access))
                self._note_limits(access)
        self._clocks: dict[int, Clock] = {}
        self._pairs: dict[int, ReleaseAcquire] = {}
        for domain in dict.fromkeys(domain for domain, _ in self._sites):
            most = max(len(sites) for (own, _), sites in self._sites.items() if own == domain)
            release_bits = RELEASE_BITS * has_release_and_acquire(code, domain)
            self._clocks[domain] = Clock(code, domain, most, release_bits, subgroup_size)
            if release_bits:
                self._pairs[domain] = ReleaseAcquire(code, self._clocks[domain])

    @property
    def _orderings(self) -> list[Clock | ReleaseAcquire]:
        return [*self._clocks.values(), *self._pairs.values()]

    def _note_limits(self, access: Access) -> None:
        if access.kind == "merge":
            self._code.note_unchecked("stores parts of words atomically, where races are not seen")
        if access.space != "image" and len(extent_of(self._code, access).scalars) > MAX_SCALARS:
            self._code.note_unchecked(f"copies more than {MAX_SCALARS:,} numbers at once")
            self._code.misses_writes |= access.writes

    def before(self, place: Located) -> None:
        for each in self._orderings:
            each.before(place.instruction)
        if self._clocks and place.instruction.opcode == Op.ControlBarrier:
            self._code.current = with_log_ordered(self._code, place.instruction)

    def after(self, place: Located) -> None:
        for each in self._orderings:
            each.after(place.instruction)

    def at_access(self, visit: VisitedAccess) -> None:
        code, access = self._code, visit.access
        shadow = self._shadows.of(access)
        if shadow is None or (access.space == "image" and visit.offset is None):
            return
        domain = DOMAINS[access.space]
        stamp = self._clocks[domain].stamp(self._sites[domain, access.kind][_site_of(access)][0])
        value = self._hash_of_value(access) if access.kind == "write" else stamp
        for offset, is_valid in self._pieces(visit, shadow):
            piece = offset // shadow.granule
            if visit.row is None:
                cell = code.slab + shadow.start + piece * shadow.cell_words
            else:
                is_valid &= piece < code.row_field(visit.row, ROW.cells)
                cell = code.row_field(visit.row, ROW.shadow) + piece * shadow.cell_words
            cell = is_valid.choose(cell, code.computed_once("scratch cell", self._scratch_cell))
            seen = self._exchange(access.kind, shadow, self._clocks[domain], cell, stamp, value)
            self._count_races(visit, stamp, seen, is_valid, offset)
            if self._needs_a_value(access, shadow):
                written = (other for kind, other, _ in seen if kind != "read")
                is_fresh = functools.reduce(operator.or_, written, code.word(0)).equals(0)
                self._unwritten.add(_site_of(access), access, is_valid & is_fresh, offset)

    def _scratch_cell(self) -> Word:
        code = self._code
        return (code.workgroup * 7 + code.lane) % _SCRATCH_CELLS * _LARGEST_CELL + self._scratch

    def _pieces(self, visit: VisitedAccess, shadow: Shadow) -> Iterator[tuple[Word, Truth]]:
        """Yield the offset of each granule that the access covers, and whether that is valid."""
        code = self._code
        if visit.access.space == "image":
            yield visit.offset or code.word(0), visit.is_valid
            return
        extent = extent_of(code, visit.access)
        start = visit.offset or extent.offset(code, visit)
        if extent.lines:
            yield from self._pieces_of_matrix(extent, start, shadow.granule, visit.is_valid)
        elif len(scalars := extent.scalars) <= MAX_SCALARS:
            bytes_ = (x for offset, size in scalars for x in range(offset, offset + size))
            yield from ((start + x, visit.is_valid) for x in bytes_ if not x % shadow.granule)

    def _pieces_of_matrix(
        self, extent: Extent, start: Word, granule: int, is_valid: Truth
    ) -> Iterator[tuple[Word, Truth]]:
        """Deal a matrix's granules to the lanes in turn. Only the driver knows the true layout."""
        assert extent.lines
        code, in_line = self._code, extent.lines.nbytes // granule
        stride = extent.stride_of_lines(code) * extent.layout.size
        total = in_line * extent.lines.number
        for first in range(0, total, self._subgroup_size):
            piece = code.lane % self._subgroup_size + first
            yield (
                start + piece // in_line * stride + piece % in_line * granule,
                is_valid & (piece < total),
            )

    def _hash_of_value(self, access: Access) -> Word:
        code, instruction = self._code, access.instruction
        if instruction.opcode not in (Op.Store, Op.ImageWrite, Op.CooperativeMatrixStoreKHR):
            return code.lane.hashed()  # The value is not at hand, so it counts as its own.
        value = instruction.texel if instruction.opcode == Op.ImageWrite else instruction.object
        words = itertools.islice(code.words_of(value, code.module.type_of(value)), MAX_SCALARS)
        return functools.reduce(lambda mixed, word: (mixed + word).hashed(), words, code.word(1))

    def _exchange(
        self, kind: str, shadow: Shadow, clock: Clock, cell: Word, stamp: Word, value: Word
    ) -> list[tuple[str, Word, Truth]]:
        """Stamp a cell. Return each earlier stamp, with its kind and whether it conflicts."""
        code, seen = self._code, []
        atomic = code.log_atomically
        if kind == "write":
            last = atomic(Op.AtomicExchange, cell, stamp)
            own = value & _VALUE_BITS | stamp.hashed() & ~_VALUE_BITS
            theirs = atomic(Op.AtomicExchange, cell + 1, own)
            # Writes at the same instant may swap the two words in different orders.
            is_theirs = ((theirs ^ last.hashed()) & ~_VALUE_BITS).equals(0)
            seen.append((kind, last, is_theirs & ((theirs ^ own) & _VALUE_BITS).differs(0)))
        elif kind in shadow.words:
            seen.append((kind, atomic(Op.AtomicUMax, cell + shadow.words[kind], stamp), ~code.true))
            atomic(Op.AtomicUMax, cell + (shadow.words[kind] + 1), stamp ^ clock.identity)
        others = [x for x in shadow.words if x != kind and x in CONFLICTS[kind]]
        if others:
            code.fence_log()
        for other in others:
            seen.append((other, atomic(Op.AtomicLoad, cell + shadow.words[other]), code.true))
            if other != "write":
                mirrored = atomic(Op.AtomicLoad, cell + (shadow.words[other] + 1))
                seen.append(
                    (other, mirrored.equals(0).choose(0, mirrored ^ clock.identity), code.true)
                )
        return seen

    def _count_races(
        self,
        visit: VisitedAccess,
        stamp: Word,
        seen: list[tuple[str, Word, Truth]],
        is_valid: Truth,
        offset: Word,
    ) -> None:
        code, access, domain = self._code, visit.access, DOMAINS[visit.access.space]
        racer, its_kind, races, may_race = code.word(0), code.word(0), ~code.true, ~code.true
        for kind, other, conflicts in seen:
            if conflicts.known is not False:
                maybe, surely = self._clocks[domain].are_unordered(stamp, other)
                if domain in self._pairs:
                    conflicts &= ~self._pairs[domain].happened_before(other)
                surely &= conflicts
                racer = surely.choose(other, racer)
                its_kind = surely.choose(_KINDS.index(kind), its_kind)
                races, may_race = races | surely, may_race | (maybe & conflicts)
        self._races.add(
            _site_of(access), access, is_valid & races, racer, its_kind, offset, visit.row or 0
        )
        self._possible_races.add(None, None, is_valid & may_race & ~races)

    def _needs_a_value(self, access: Access, shadow: Shadow) -> bool:
        """Return whether an access reads workgroup memory that starts without one."""
        code, instruction = self._code, access.instruction
        if access.space != "workgroup" or code.misses_writes or "merge" in shadow.words:
            return False
        is_dropped = instruction.result not in code.usage.users
        only_writes = access.kind == "write" or instruction.opcode == Op.AtomicStore
        only_writes |= instruction.opcode == Op.AtomicExchange and is_dropped
        return not (only_writes or code.module.define(access.path.variable).initializer)

    def lay_out(self, dispatch: CheckedDispatch) -> None:
        for each in self._orderings:
            each.lay_out(dispatch)

    def decode(self, dispatch: CheckedDispatch, log: LogWords) -> Iterator[Finding]:
        races = list(self._races.failures(dispatch, log))
        yield from (self._race(dispatch, *each) for each in races)
        raced = {access.path.variable for access, _ in races}
        for access, failure in self._unwritten.failures(dispatch, log):
            if access.path.variable not in raced:  # A read may merely have won its race.
                index = self._index(access, *failure.details)
                what = dispatch.label_of(access, 0).text
                yield dispatch.finding(
                    "uninitialised",
                    access.source,
                    f"uninitialised read of {what}: nothing wrote index {index}, {failure}",
                    index=index,
                    invocation=failure.invocation,
                )

    def unchecked(self, dispatch: CheckedDispatch, log: LogWords) -> Iterator[str]:
        if any(self._possible_races.failures(dispatch, log)):
            yield "passes more barriers than can be counted, and may race after them"

    def _index(self, access: Access, offset: int) -> int:
        if access.space == "image":
            return offset
        if access.space == "address":
            return offset // extent_of(self._code, access).layout.size
        return index_at(layout_of_root(self._code, access.path.variable), offset)

    def _race(self, dispatch: CheckedDispatch, access: Access, failure: Failure) -> Finding:
        stamp, its_kind, offset, row = failure.details
        clock = self._clocks[DOMAINS[access.space]]
        _, other = [*self._sites[clock.domain, _KINDS[its_kind]].values()][
            (stamp & clock.site.mask) - 1
        ]
        (argument, what), index = dispatch.label_of(access, row), self._index(access, offset)
        racer = clock.invocation_of(dispatch, stamp, failure.workgroup)
        file, line = dispatch.file_and_line(other.source)
        is_near = file == dispatch.file_and_line(access.source)[0]
        where = (
            "" if not file else f" at line {line}" if is_near else f" at {printable(file)}:{line}"
        )
        return dispatch.finding(
            "race",
            access.source,
            f"race on {what}, index {index}: nothing orders this {access.kind} in invocation "
            f"{failure.invocation} and the {other.kind}{where} in invocation {racer} "
            f"({counted(failure.times, 'time')} in all)",
            access=access.kind,
            argument=argument,
            variable=self._code.module.name(access.path.variable),
            index=index,
            invocation=failure.invocation,
            other={"access": other.kind, "file": file, "line": line, "invocation": racer},
        )
