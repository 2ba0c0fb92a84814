"""The check for data races and for reads of unwritten workgroup memory, through shadow memory."""

import functools
import itertools
import operator
from collections.abc import Hashable, Iterator

from vkrun.base.errors import counted, printable
from vkrun.instruments.findings import Finding
from vkrun.instruments.sanitizer.check import Check, CheckedDispatch, LogWords
from vkrun.instruments.sanitizer.checked_code import CheckedCode, VisitedAccess
from vkrun.instruments.sanitizer.counters import Failure, FailureCounters
from vkrun.instruments.sanitizer.extents import MAX_SCALARS, extent_of, index_at, layout_of_root
from vkrun.instruments.sanitizer.ordering import DOMAINS, with_log_ordered
from vkrun.instruments.sanitizer.shadow.access_queue import AccessQueue
from vkrun.instruments.sanitizer.shadow.batching import BatchPlan, Pending
from vkrun.instruments.sanitizer.shadow.clocks import Clock
from vkrun.instruments.sanitizer.shadow.granules import Granules
from vkrun.instruments.sanitizer.shadow.memory import CONFLICTS, Shadows
from vkrun.instruments.sanitizer.shadow.release_acquire import (
    RELEASE_BITS,
    ReleaseAcquire,
    has_release_and_acquire,
)
from vkrun.instruments.sanitizer.shadow.sites import Form, Sites
from vkrun.spirv.analysis.accesses import Access, Located
from vkrun.spirv.generated_grammar import ATOMIC_OPS, Op
from vkrun.spirv.module import Instruction
from vkrun.spirv.words import Truth, Word

_KINDS = list(CONFLICTS)
# The second word of a write has these bits of its value's hash, and the rest of its stamp's. An
# entry of the queue has them too, and its site in the rest.
_VALUE_BITS = 0xFFFFC000
_MAX_QUEUED_SITES = 1 << 14
_SCRATCH_CELLS, _LARGEST_CELL = 64, 16  # An access that is not valid goes to a scratch cell.
_Seen = list[tuple[str, Word, Truth]]  # Earlier stamps, each with its kind and if it conflicts.


class RaceCheck(Check):
    """Reports two conflicting accesses that nothing orders, in whichever order they ran.

    Each access leaves its stamp in the shadow, and then looks at the stamps of the others. So one
    of any two sees both.
    """

    def __init__(
        self, code: CheckedCode, shadows: Shadows, subgroup_size: int, may_add_iterations: bool
    ) -> None:
        self._code, self._shadows = code, shadows
        for access in filter(shadows.of, code.accesses):
            self._note_limits(access)
        self._sites, self._granules = Sites(code, shadows), Granules(code, subgroup_size)
        self._races = FailureCounters(code, self._sites.accesses)
        self._unwritten = FailureCounters(code, self._sites.accesses)
        self._possible_races = FailureCounters[None](code)
        self._scratch = code.reserve(_SCRATCH_CELLS * _LARGEST_CELL)
        self._clocks: dict[int, Clock] = {}
        self._pairs: dict[int, ReleaseAcquire] = {}
        for domain in dict.fromkeys(form.domain for form in self._sites.forms):
            most = max(len(self._sites.numbers(domain, kind)) for kind in _KINDS)
            release_bits = RELEASE_BITS * has_release_and_acquire(code, domain)
            self._clocks[domain] = Clock(code, domain, most, release_bits, subgroup_size)
            if release_bits:
                self._pairs[domain] = ReleaseAcquire(code, self._clocks[domain])
        self._plan = BatchPlan(code, self._entries_of, self._orders, may_add_iterations)
        self._queue = AccessQueue(code, self._plan.capacity, self._check_entry)
        self._atomic_word = code.word(0)  # The `word_number` of the current instruction.

    def _note_limits(self, access: Access) -> None:
        if access.kind == "merge":
            self._code.note_unchecked("stores parts of words atomically, where races are not seen")
        if access.space != "image" and len(extent_of(self._code, access).scalars) > MAX_SCALARS:
            self._code.note_unchecked(f"copies more than {MAX_SCALARS:,} numbers at once")
            self._code.misses_writes |= access.writes

    def _entries_of(self, place: Located) -> Pending:
        added, forms = Pending(), [*self._sites.forms]
        for access in place.accesses if len(self._sites.accesses) <= _MAX_QUEUED_SITES else ():
            if shadow := self._shadows.of(access):
                bit = 1 << forms.index(self._sites.of(access)[0])
                added = added.then(Pending(self._granules.count(access, shadow), bit))
        return added

    def _orders(self, instruction: Instruction) -> bool:
        """Return whether an instruction changes stamps, or what an earlier one is ordered with."""
        may_pair = instruction.opcode == Op.MemoryBarrier or instruction.opcode in ATOMIC_OPS
        return instruction.opcode == Op.ControlBarrier or (may_pair and bool(self._pairs))

    def at_block(self, label: int) -> None:
        self._queue.drain(self._plan.at_start.get(label, 0))

    def at_exit(self, label: int, place: Located) -> None:
        self._queue.drain(self._plan.at_exit.get(label, 0))

    def at_end(self) -> None:
        self._queue.drain(self._plan.at_end)

    def before(self, place: Located) -> None:
        instruction = place.instruction
        self._queue.drain(self._plan.before.pop(id(instruction), 0))
        self._move_base(instruction, 1)
        for clock in self._clocks.values():
            clock.before(instruction)
        for pair in self._pairs.values():
            pair.before(instruction, self._atomic_word)
        if self._clocks and instruction.opcode == Op.ControlBarrier:
            self._code.current = with_log_ordered(self._code, instruction)

    def _move_base(self, call: Instruction, direction: int) -> None:
        if call.opcode == Op.FunctionCall and (offset := self._plan.positions.get(id(call))):
            self._queue.base.store(self._queue.base.value + direction * offset)

    def after(self, place: Located) -> None:
        self._move_base(place.instruction, -1)
        for clock in self._clocks.values():
            clock.after(place.instruction)
        for pair in self._pairs.values():
            pair.after(place.instruction, self._atomic_word)

    def at_access(self, visit: VisitedAccess) -> None:
        code, access, key = self._code, visit.access, id(visit.access.instruction)
        self._queue.drain(self._plan.before.pop(key, 0))
        self._atomic_word, shadow = code.word(0), self._shadows.of(access)
        if shadow is None or (access.space == "image" and visit.offset is None):
            return
        if self._pairs and access.instruction.opcode in ATOMIC_OPS:
            self._atomic_word = self._granules.word_number(visit, shadow)
        form, site = self._sites.of(access)
        value = self._hash_of_value(access) & _VALUE_BITS if form.kind == "write" else code.word(0)
        for cell, is_valid in self._granules.cells(visit, shadow):
            if key in self._plan.positions:
                self._queue.put(self._plan.positions[key], is_valid.choose(cell, 0), value | site)
                self._plan.positions[key] += 1
            else:
                cell = is_valid.choose(cell, code.computed_once("scratch cell", self._scratch_cell))
                self._check_cell(form, code.word(site), cell, value, is_valid)

    def _scratch_cell(self) -> Word:
        code = self._code
        return (code.workgroup * 7 + code.lane) % _SCRATCH_CELLS * _LARGEST_CELL + self._scratch

    def _own_value(self) -> Word:
        """Emit a hash for a write that conflicts with any other, whatever the two store."""
        code = self._code
        return (code.workgroup * code.invocations + code.lane + 1).hashed()

    def _hash_of_value(self, access: Access) -> Word:
        code, instruction = self._code, access.instruction
        has_value = instruction.opcode in (Op.Store, Op.ImageWrite, Op.CooperativeMatrixStoreKHR)
        if not has_value or id(instruction) in self._shadows.updating_stores:
            return code.computed_once("own value", self._own_value)
        value = instruction.texel if instruction.opcode == Op.ImageWrite else instruction.object
        words = itertools.islice(code.words_of(value, code.module.type_of(value)), MAX_SCALARS)
        return functools.reduce(lambda mixed, word: (mixed + word).hashed(), words, code.word(1))

    def _check_entry(self, forms: int, cell: Word, rest: Word) -> None:
        """Emit the check of an entry of the queue, whose form is one of these."""
        code, site = self._code, rest & ~_VALUE_BITS
        for position, (form, numbers) in enumerate(self._sites.forms.items()):
            if forms >> position & 1:
                is_alone = forms == 1 << position
                with code.only_if(code.true if is_alone else site - numbers.start < len(numbers)):
                    self._check_cell(form, site, cell, rest & _VALUE_BITS, code.true)

    def _check_cell(self, form: Form, site: Word, cell: Word, value: Word, is_valid: Truth) -> None:
        code, first = self._code, self._sites.numbers(form.domain, form.kind).start
        stamp = self._clocks[form.domain].stamp(site + (1 - first))
        seen = self._exchange(form, cell, stamp, value)
        racer, its_kind, races, may_race = code.word(0), code.word(0), ~code.true, ~code.true
        for kind, other, conflicts in seen:
            if conflicts.known is not False:
                maybe, surely = self._clocks[form.domain].are_unordered(stamp, other)
                may_follow, follows = self._happened_before(form, kind, other)
                maybe, surely = maybe & conflicts & ~follows, surely & conflicts & ~may_follow
                racer = surely.choose(other, racer)
                its_kind = surely.choose(_KINDS.index(kind), its_kind)
                races, may_race = races | surely, may_race | maybe
        self._races.add_at(site, is_valid & races, racer, its_kind, cell)
        self._possible_races.add(None, None, is_valid & may_race & ~races)
        if form.needs_a_value:
            written = (other for kind, other, _ in seen if kind != "read")
            is_fresh = functools.reduce(operator.or_, written, code.word(0)).equals(0)
            self._unwritten.add_at(site, is_valid & is_fresh, cell)

    def _happened_before(self, form: Form, kind: str, other: Word) -> tuple[Truth, Truth]:
        """Emit whether a release and an acquire may order an earlier access, and surely do."""
        if form.domain not in self._pairs:
            return ~self._code.true, ~self._code.true
        coherent = 0 if form.is_private else len(self._sites.numbers(form.domain, kind, True))
        are_coherent = other & self._clocks[form.domain].site.mask < coherent + 1
        return self._pairs[form.domain].happened_before(other, are_coherent)

    def _exchange(self, form: Form, cell: Word, stamp: Word, value: Word) -> _Seen:
        """Stamp a cell, and return the stamps that it had."""
        code, clock, kind, seen = self._code, self._clocks[form.domain], form.kind, _Seen()
        atomic, words = code.log_atomically, {x: 2 * n for n, x in enumerate(form.kinds)}
        if kind == "write":
            last = atomic(Op.AtomicExchange, cell, stamp)
            own = value | stamp.hashed() & ~_VALUE_BITS
            theirs = atomic(Op.AtomicExchange, cell + 1, own)
            # Writes at the same instant may swap the two words in different orders.
            is_theirs = ((theirs ^ last.hashed()) & ~_VALUE_BITS).equals(0)
            seen.append((kind, last, is_theirs & ((theirs ^ own) & _VALUE_BITS).differs(0)))
        elif kind in words:
            seen.append((kind, atomic(Op.AtomicUMax, cell + words[kind], stamp), ~code.true))
            atomic(Op.AtomicUMax, cell + (words[kind] + 1), stamp ^ clock.identity)
        others = [x for x in words if x != kind and x in CONFLICTS[kind]]
        if form.needs_a_value and kind == "atomic load" and "atomic" in words:
            seen.append(("atomic", atomic(Op.AtomicLoad, cell + words["atomic"]), ~code.true))
        if others:
            code.fence_log()
        for other in others:
            seen.append((other, atomic(Op.AtomicLoad, cell + words[other]), code.true))
            if other != "write":
                mirrored = atomic(Op.AtomicLoad, cell + (words[other] + 1))
                first = mirrored.equals(0).choose(0, mirrored ^ clock.identity)
                seen.append((other, first, code.true))
        return seen

    def lay_out(self, dispatch: CheckedDispatch) -> None:
        for clock in self._clocks.values():
            clock.lay_out(dispatch)
        for pair in self._pairs.values():
            pair.lay_out(dispatch)

    def decode(self, dispatch: CheckedDispatch, log: LogWords) -> Iterator[Finding]:
        races, raced = dict[Hashable, Finding](), set[int]()
        for access, failure in self._races.failures(dispatch, log):
            stamp, its_kind, _ = failure.details
            clock = self._clocks[DOMAINS[access.space]]
            numbers = self._sites.numbers(clock.domain, _KINDS[its_kind])
            other = self._sites.accesses[numbers[(stamp & clock.site.mask) - 1]]
            # Each of the two may have seen the other.
            pair = frozenset(x.source or x.path.variable for x in (access, other))
            races.setdefault(pair, self._race(dispatch, access, other, failure))
            raced.add(access.path.variable)
        yield from races.values()
        for access, failure in self._unwritten.failures(dispatch, log):
            if access.path.variable not in raced:  # A read may merely have won its race.
                _, index = self._element_at(dispatch, access, *failure.details)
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
            yield "passes more barriers or releases than can be counted, and may race after them"

    def _element_at(self, dispatch: CheckedDispatch, access: Access, cell: int) -> tuple[int, int]:
        """Return the row and the index of the element that a cell stands for."""
        shadow = self._shadows.of(access)
        assert shadow
        row, offset = self._granules.locate(dispatch, access, shadow, cell)
        if access.space == "image":
            return row, offset
        if access.space == "address":
            return row, offset // extent_of(self._code, access).layout.size
        return row, index_at(layout_of_root(self._code, access.path.variable), offset)

    def _race(
        self, dispatch: CheckedDispatch, access: Access, other: Access, failure: Failure
    ) -> Finding:
        (stamp, _, cell), domain = failure.details, DOMAINS[access.space]
        row, index = self._element_at(dispatch, access, cell)
        argument, what = dispatch.label_of(access, row)
        workgroup, racer = self._clocks[domain].author_of(dispatch, stamp, failure.workgroup)
        file, line = dispatch.file_and_line(other.source)
        is_near = file == dispatch.file_and_line(access.source)[0]
        where = (
            "" if not file else f" at line {line}" if is_near else f" at {printable(file)}:{line}"
        )
        is_handoff = domain in self._pairs and workgroup != failure.workgroup
        is_private = any(self._sites.of(each)[0].is_private for each in (access, other))
        return dispatch.finding(
            "race",
            access.source,
            f"race on {what}, index {index}: nothing orders this {access.kind} in invocation "
            f"{failure.invocation} and the {other.kind}{where} in invocation {racer} "
            f"({counted(failure.times, 'time')} in all)"
            + "; between workgroups, fences order only coherent memory"
            * (is_handoff and is_private),
            access=access.kind,
            argument=argument,
            variable=self._code.module.name(access.path.variable),
            index=index,
            invocation=failure.invocation,
            other={"access": other.kind, "file": file, "line": line, "invocation": racer},
        )
