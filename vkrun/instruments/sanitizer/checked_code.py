"""The walk over a kernel that lets each check add its code, and what that code shares."""

import contextlib
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from vkrun.instruments.builder import SCRATCH_WORD, Instrumenter
from vkrun.instruments.sanitizer.failure_log import FailureSlot, flush
from vkrun.spirv.analysis.accesses import Access, Located, located
from vkrun.spirv.generated_grammar import BuiltIn, LoopControl, MemorySemantics, Op
from vkrun.spirv.interface import Binding
from vkrun.spirv.kernel import KernelModule
from vkrun.spirv.module import Instruction, Module
from vkrun.spirv.words import Register, Truth, Word

# Nothing may stand in front of these in a block.
_LEADING = frozenset([Op.Phi, Op.Variable, Op.Line, Op.NoLine])
_BARRIERS = Op.ControlBarrier, Op.MemoryBarrier
UPDATES_PER_PIN = 16  # How many updates of some registers may come between two `pin`s.
_EXITS = Op.Branch, Op.BranchConditional, Op.Switch, Op.Return, Op.ReturnValue
_MERGES = Op.LoopMerge, Op.SelectionMerge


class Row(NamedTuple):
    """The offsets of the words in the log that describe one argument, or one other buffer."""

    shadow: int = 0  # Where its shadow starts.
    cells: int = 1  # How many cells of shadow it has.
    size: int = 2
    low: int = 3  # The halves of its device address.
    high: int = 4
    first_cell: int = 5  # Which of its cells the shadow starts with. It may be negative.
    origin: int = 6  # A number for its first word, from which those of the others count up.


ROW = Row()


@dataclasses.dataclass
class VisitedAccess:
    """An access while its code is emitted. Each check adds what it has worked out."""

    access: Access
    indices: list[Word]  # They are safe to use, once the bounds check has seen them.
    is_valid: Truth  # False if it is out of bounds, so that it causes no further finding.
    row: Word | None = None  # The number of its argument's row.
    offset: Word | None = None  # In bytes, for an address. In texels, for an image.


class Hooks:
    """Adds code to a module. Each method is called at one kind of place, and may emit there."""

    def at_function(self, function: int) -> None:
        """Emit code at the start of a function's first block."""

    def at_block(self, label: int) -> None:
        """Emit code at the start of a block."""

    def at_access(self, visit: VisitedAccess) -> None:
        """Emit code in front of an access to memory."""

    def before(self, place: Located) -> None:
        """Emit code in front of any instruction, after `at_access`."""

    def after(self, place: Located) -> None:
        """Emit code behind an instruction that has a result or is a barrier."""

    def at_exit(self, label: int, place: Located) -> None:
        """Emit code at the end of a block. `place` is the branch or the return that ends it."""

    def at_end(self) -> None:
        """Emit code for when the invocation has returned."""


class CheckedCode(Instrumenter):
    """Builds the checked form of a kernel.

    The log starts with the words that `reserve` allots, and goes on with a `Row` for each argument
    and with what each dispatch adds. A slab is the part of the log that belongs to one workgroup.
    """

    def __init__(
        self, kernel: KernelModule, counts: Sequence[int], *, needs_fences: bool = True
    ) -> None:
        """Analyse a kernel. `counts` has the number of arguments of each binding."""
        super().__init__(kernel)
        analysis, entry = kernel.analysis, kernel.entry
        self.usage, self._needs_fences = analysis.usage(entry.function), needs_fences
        self.places = {f: list(located(analysis, self.usage, f)) for f in self.usage.functions}
        self.accesses = [a for each in self.places.values() for x in each for a in x.accesses]
        # For each variable of a binding: the binding, and the rows of its arguments.
        self.arguments: dict[int, tuple[Binding, range]] = {
            variable: (binding, range(sum(counts[:number]), sum(counts[: number + 1])))
            for number, binding in enumerate(entry.bindings)
            for variable in binding.variables
        }
        self.host_features, self.message_sets = kernel.host_features, kernel.message_sets
        self.argument_count = sum(counts)
        self.invocations = math.prod(entry.local_size)
        self.unchecked: list[str] = []
        self.misses_writes = False
        self.fixed_words, self.slab_words = 1, 0
        self.parameter_words: dict[Hashable, int] = {}  # By the parameters' names.
        self.failure_slots: list[list[FailureSlot]] = []  # Those of each check.
        self.current: Instruction  # A hook may replace the instruction that it is called for.
        self._pinned, self._pin_function = Register(self), 0
        self._prologue: list[Instruction] = []
        self._computed: dict[Hashable, Register] = {}

    @property
    def true(self) -> Truth:
        return Truth(self, known=True)

    def note_unchecked(self, text: str) -> None:
        """Note something that cannot be checked. The text follows the kernel's title."""
        if text not in self.unchecked:
            self.unchecked.append(text)

    def reserve(self, words: int) -> int:
        """Allot words of the log, and return the position of the first."""
        self.fixed_words += words
        return self.fixed_words - words

    def reserve_in_slab(self, words: int) -> int:
        """Allot words of each workgroup's slab, and return the offset of the first."""
        self.slab_words += words
        return self.slab_words - words

    def computed_once(self, key: Hashable, compute: Callable[[], Word]) -> Word:
        """Return a value that each invocation computes once, when it starts."""
        if key not in self._computed:
            with self.in_prologue():
                value, register = compute(), Register(self)
                register.store(value)
                self._computed[key] = register
        return self._computed[key].value

    @contextlib.contextmanager
    def in_prologue(self) -> Iterator[None]:
        outer, self.code = self.code, self._prologue
        yield
        self.code = outer

    @contextlib.contextmanager
    def discarding(self) -> Iterator[None]:
        """Throw away the code that the `with` block emits, which only learns what is `known`."""
        outer, self.code = self.code, []
        yield
        self.code = outer

    def parameter(self, name: Hashable) -> Word:
        """Return a value that the host writes to the log for each dispatch."""
        if name not in self.parameter_words:
            self.parameter_words[name] = self.reserve(1)
        return self.computed_once(name, lambda: self.read_log(self.parameter_words[name]))

    def pin(self, registers: Sequence[Register]) -> None:
        """Emit a store of some registers that never happens, though the driver cannot know that.

        Otherwise LLVM moves all that updates them to where they are read, at the end. The operands
        then stay alive all the way, and its time grows with the square of the kernel's length.
        """
        if not self._pin_function:
            with self.new_function() as self._pin_function:
                never = (self._pinned.value & self.parameter("zero")).differs(0)
                with self.only_if(never):
                    self.write_log(SCRATCH_WORD, 0)
        self._pinned.store(functools.reduce(operator.xor, (each.value for each in registers)))
        self.call(self._pin_function)

    def fence_log(self) -> None:
        """Emit a fence, so that earlier atomics on the log are seen before later ones."""
        if self._needs_fences:
            semantics = MemorySemantics.AcquireRelease | MemorySemantics.UniformMemory
            self.add(Op.MemoryBarrier, self.log_scope, self.constant(semantics))

    def row_field(self, row: Word, field: int) -> Word:
        """Emit a read of one word of a `Row`."""

        def read() -> Word:
            return self.read_log(self.parameter("rows") + row * len(ROW) + field)

        return read() if row.known is None else self.computed_once(("row", row.known, field), read)

    @property
    def workgroup(self) -> Word:
        """The workgroup's number in the grid."""

        def number() -> Word:
            x, y, z = self.built_in(BuiltIn.WorkgroupId)
            width, height, _ = self.built_in(BuiltIn.NumWorkgroups)
            return (z * height + y) * width + x

        return self.computed_once("workgroup", number)

    @property
    def lane(self) -> Word:
        """The invocation's number in its workgroup."""
        return self.computed_once("lane", lambda: self.built_in(BuiltIn.LocalInvocationIndex)[0])

    @property
    def slab(self) -> Word:
        """The position of the workgroup's slab in the log."""

        def start() -> Word:
            return self.parameter("slabs") + self._place_in_batch() * self.parameter("slab words")

        return self.computed_once("slab", start)

    def _place_in_batch(self) -> Word:
        return self.workgroup - self.parameter("first workgroup")

    def is_variable(self, root: int) -> bool:
        return self.module.define(root).opcode == Op.Variable

    def is_arrayed(self, variable: int) -> bool:
        """Return whether a variable's first index chooses among several arguments."""
        if variable not in self.arguments:
            return False
        return self.analysis.descriptor_type(variable)[0] != self.module.pointee(variable)

    def run(self, checks: Sequence[Hooks]) -> Module:
        """Call the hooks at every place that the kernel can reach, and return the module."""
        self.code = []
        for function, body in self.module.functions.items():
            if function in self.places:
                self._rewrite(function, checks)
            else:
                self.code += body
        with self.new_entry_function():
            start, in_batch = len(self.code), self.true
            if self.slab_words:
                in_batch = self._place_in_batch() < self.parameter("batch")
            with self.only_if(in_batch):
                self.call(self.entry.function)
                for check in checks:
                    check.at_end()
                if slots := [slot for each in self.failure_slots for slot in each]:
                    flush(self, slots, lambda: (self.workgroup, self.lane))
            self.code[start:start] = self._prologue
        return self.finish()

    def _rewrite(self, function: int, checks: Sequence[Hooks]) -> None:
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
            label = place.instruction.result if opcode == Op.Label else label
            if is_open and opcode in (*_MERGES, *_EXITS):
                rest = (places[n] for n in range(position, len(places)))
                last = next(each for each in rest if each.instruction.opcode in _EXITS)
                for check in checks:
                    check.at_exit(label, last)
            if is_open and opcode not in _LEADING:
                self._visit(place, checks)
            else:
                self.code.append(self.current)
            is_open &= opcode not in _MERGES  # The branch must follow at once.
            if position in starts:
                is_open = True
                for check in checks:
                    if position == min(starts):
                        check.at_function(function)
                    check.at_block(starts[position])

    def _visit(self, place: Located, checks: Sequence[Hooks]) -> None:
        for access in place.accesses:
            indices = [
                Word(self, self.as_uint(each.id)) if each.value is None else self.word(each.value)
                for each in access.path.subscripts
            ]
            visit = VisitedAccess(access, indices, self.true)
            for check in checks:
                check.at_access(visit)
        for check in checks:
            check.before(place)
        if self.current.opcode == Op.LoopMerge:  # Else a driver compiles many copies of each check.
            self.current = self.current.replace(loop_control=LoopControl.DontUnroll, parameters=())
        self.code.append(self.current)
        if place.instruction.result or place.instruction.opcode in _BARRIERS:
            for check in checks:
                check.after(place)
