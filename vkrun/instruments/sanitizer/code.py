"""The walk that adds the checks to a module, and the log as they share it out."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from vkrun.instruments.builder import Instrumenter
from vkrun.spirv.analysis.accesses import Access, Located, located
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.generated_grammar import BuiltIn, Op
from vkrun.spirv.interface import Binding, EntryPoint
from vkrun.spirv.module import Instruction, Module
from vkrun.spirv.words import Register, Truth, Word

# Nothing may stand in front of these in a block.
_LEADING = frozenset([Op.Phi, Op.Variable, Op.Line, Op.NoLine])
_BARRIERS = Op.ControlBarrier, Op.MemoryBarrier
_MERGES = Op.LoopMerge, Op.SelectionMerge


class Row(NamedTuple):
    """The words of the log that describe one argument, or one other buffer. These are offsets."""

    shadow: int = 0  # Where its shadow starts.
    cells: int = 1  # How many cells of shadow it has.
    size: int = 2
    low: int = 3  # The halves of its device address.
    high: int = 4


ROW = Row()


@dataclasses.dataclass
class Visit:
    """An access while its code is emitted. Each check adds what it has worked out."""

    access: Access
    indices: list[Word]  # They are safe to use, once the bounds check has seen them.
    counts: Truth  # False if it is out of bounds, so that it causes no further finding.
    row: Word | None = None  # The number of its argument's row.
    offset: Word | None = None  # In bytes, for an address. In texels, for an image.


class Probe:
    """Adds code to a module. Each method is called at one kind of place, and may emit there."""

    def at_function(self, function: int) -> None:
        """At the start of its first block."""

    def at_block(self, label: int) -> None:
        """At its start."""

    def at_access(self, visit: Visit) -> None:
        """In front of it."""

    def before(self, place: Located) -> None:
        """In front of any instruction, after `at_access`."""

    def after(self, place: Located) -> None:
        """Behind an instruction that gives a result or is a barrier."""

    def at_end(self) -> None:
        """When the invocation has returned."""


class CheckedCode(Instrumenter):
    """An entry point under the probes.

    The log has fixed words, then the rows, then what each launch adds. Memory that each workgroup
    needs is its slab. If the slabs of all would not fit, the workgroups run in batches.
    """

    def __init__(self, analysis: Analysis, entry: EntryPoint, counts: Sequence[int]) -> None:
        """`counts` has the number of arguments of each binding."""
        super().__init__(analysis, entry)
        self.module, self.usage = analysis.module, analysis.usage(entry.function)
        self.places = {f: list(located(analysis, self.usage, f)) for f in self.usage.functions}
        self.accesses = [a for each in self.places.values() for x in each for a in x.accesses]
        self.arguments: dict[int, tuple[Binding, range]] = {
            variable: (binding, range(sum(counts[:number]), sum(counts[: number + 1])))
            for number, binding in enumerate(entry.bindings)
            for variable in binding.variables
        }
        self.argument_count = sum(counts)
        self.invocations = math.prod(entry.local_size)
        self.notes: dict[str, None] = {}  # What could not be checked. Each follows the title.
        self.misses_writes = False
        self.fixed_words, self.slab_words = 1, 0
        self.settings: dict[Hashable, int] = {}  # The words that the host fills, by their names.
        self.current: Instruction  # A probe may replace the instruction that it is called for.
        self._prologue: list[Instruction] = []
        self._kept: dict[Hashable, Register] = {}

    @property
    def true(self) -> Truth:
        return Truth(self, known=True)

    def reserve(self, words: int) -> int:
        self.fixed_words += words
        return self.fixed_words - words

    def reserve_in_slab(self, words: int) -> int:
        self.slab_words += words
        return self.slab_words - words

    def kept(self, key: Hashable, compute: Callable[[], Word]) -> Word:
        """A value that each invocation works out once, when it starts."""
        if key not in self._kept:
            with self.in_prologue():
                value, register = compute(), Register(self)
                register.store(value)
                self._kept[key] = register
        return self._kept[key].value

    @contextlib.contextmanager
    def in_prologue(self) -> Iterator[None]:
        outer, self.code = self.code, self._prologue
        yield
        self.code = outer

    def setting(self, name: Hashable) -> Word:
        if name not in self.settings:
            self.settings[name] = self.reserve(1)
        return self.kept(name, lambda: self.read_log(self.settings[name]))

    def of_row(self, row: Word, field: int) -> Word:
        def read() -> Word:
            return self.read_log(self.setting("rows") + row * len(ROW) + field)

        return read() if row.known is None else self.kept(("row", row.known, field), read)

    @property
    def workgroup(self) -> Word:
        def number() -> Word:
            x, y, z = self.built_in(BuiltIn.WorkgroupId)
            width, height, _ = self.built_in(BuiltIn.NumWorkgroups)
            return (z * height + y) * width + x

        return self.kept("workgroup", number)

    @property
    def lane(self) -> Word:
        """The invocation's number in its workgroup."""
        return self.kept("lane", lambda: self.built_in(BuiltIn.LocalInvocationIndex)[0])

    @property
    def slab(self) -> Word:
        def start() -> Word:
            return self.setting("slabs") + self._place_in_batch() * self.setting("slab words")

        return self.kept("slab", start)

    def _place_in_batch(self) -> Word:
        return self.workgroup - self.setting("first workgroup")

    def is_variable(self, root: int) -> bool:
        return self.module.define(root).opcode == Op.Variable

    def is_arrayed(self, variable: int) -> bool:
        """Whether its first index chooses among several arguments."""
        if variable not in self.arguments:
            return False
        return self.analysis.descriptor_type(variable)[0] != self.module.pointee(variable)

    def run(self, probes: Sequence[Probe]) -> Module:
        """The entry point becomes a function that calls the old one."""
        self.code = []
        for function, body in self.module.functions.items():
            if function in self.places:
                self._rewrite(function, probes)
            else:
                self.code += body
        old, main = self.module.define(self.entry.function), self.new_id()
        self.add(Op.Function, old.result_type, main, 0, old.function_type)
        self.add(Op.Label, self.new_id())
        start = len(self.code)
        in_batch = self._place_in_batch() < self.setting("batch") if self.slab_words else self.true
        with self.only_if(in_batch):
            self.emit(Op.FunctionCall, old.result_type, self.entry.function)
            for probe in probes:
                probe.at_end()
        self.add(Op.Return)
        self.add(Op.FunctionEnd)
        self.code[start:start] = self._prologue
        return self.finish_as(main)

    def _rewrite(self, function: int, probes: Sequence[Probe]) -> None:
        places = self.places[function]
        # Debug instructions may stand among the phis and the variables too.
        label, last_leading = 0, dict[int, int]()
        for position, (instruction, _, _) in enumerate(places):
            label = instruction.result if instruction.opcode == Op.Label else label
            if instruction.opcode in (Op.Label, Op.Phi, Op.Variable):
                last_leading[label] = position
        starts = {position: label for label, position in last_leading.items()}
        is_open = False
        for position, place in enumerate(places):
            self.current, opcode = place.instruction, place.instruction.opcode
            is_open &= opcode not in (Op.Label, Op.FunctionEnd)
            if is_open and opcode not in _LEADING:
                self._visit(place, probes)
            else:
                self.code.append(self.current)
            is_open &= opcode not in _MERGES  # The branch must follow at once.
            if position in starts:
                is_open = True
                for probe in probes:
                    if position == min(starts):
                        probe.at_function(function)
                    probe.at_block(starts[position])

    def _visit(self, place: Located, probes: Sequence[Probe]) -> None:
        for access in place.accesses:
            indices = [
                Word(self, self.as_uint(each.id)) if each.value is None else self.word(each.value)
                for each in access.path.subscripts
            ]
            visit = Visit(access, indices, self.true)
            for probe in probes:
                probe.at_access(visit)
        for probe in probes:
            probe.before(place)
        self.code.append(self.current)
        if place.instruction.result or place.instruction.opcode in _BARRIERS:
            for probe in probes:
                probe.after(place)
