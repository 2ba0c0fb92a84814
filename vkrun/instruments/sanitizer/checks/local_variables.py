"""Reads of a local variable or array that nothing wrote."""

import functools
import operator
from collections.abc import Iterator, Mapping

from vkrun.instruments.findings import Finding
from vkrun.instruments.sanitizer.check import Check, CheckedDispatch, LogWords
from vkrun.instruments.sanitizer.checked_code import CheckedCode, VisitedAccess
from vkrun.instruments.sanitizer.checks.definedness import Definedness
from vkrun.instruments.sanitizer.counters import FailureCounters
from vkrun.instruments.sanitizer.scalars import ScalarNumbering
from vkrun.spirv.analysis.accesses import Access, Located
from vkrun.spirv.generated_grammar import Op, StorageClass
from vkrun.spirv.module import Instruction
from vkrun.spirv.words import ALL_ONES, Truth, Word

_Bits = list[Word]  # One bit for each scalar of a value, from the lowest bit of the first word on.


class LocalCheck(Check):
    """Reports a read of what nothing wrote, by keeping a bit for each scalar of a variable."""

    def __init__(self, code: CheckedCode) -> None:
        self._code, self._definitions = code, Definedness(code)
        self._counters = FailureCounters[Access](code)
        self._scalars = ScalarNumbering(code)
        self._size_of = self._scalars.behind
        self._copied: dict[int, _Bits] = {}  # By the load that gives the value.
        self._marks: dict[int, int] = {}  # The array of bits for each variable that is followed.
        for variable in sorted(self._definitions.followed):
            # An access of several bits may reach into one more word.
            words = code.constant(-(-self._size_of(variable) // 32) + 1)
            array = code.declare(Op.TypeArray, code.uint, words)
            empty = code.declare(Op.ConstantNull, array)
            self._marks[variable] = code.variable(StorageClass.Private, array, empty)

    def at_function(self, function: int) -> None:
        if function != self._code.entry.function:  # Each call has variables of its own.
            for each in self._code.module.functions[function]:
                if each.opcode == Op.Variable and each.result in self._marks:
                    self._write_whole(each.result, self._filled(each.result, 0))

    def at_access(self, visit: VisitedAccess) -> None:
        code, access, instruction = self._code, visit.access, visit.access.instruction
        if access.path.variable not in self._marks:
            return
        variable = access.path.variable
        first = self._scalars.first_of(visit)
        count = self._size_of(access.pointer)
        if access.kind == "write":
            copied = (
                self._copied.get(instruction.object) if instruction.opcode == Op.Store else None
            )
            self._write(variable, first, count, copied or self._filled(access.pointer, ALL_ONES))
            return
        bits = self._read(variable, first, count)
        if instruction.result in self._definitions.copies:
            self._copied[instruction.result] = bits
            return
        if code.module.define(code.module.pointee(access.pointer)).opcode == Op.TypeVector:
            needed = self._needed_lanes(
                instruction, instruction.result, {n: n for n in range(count)}
            )
            is_missing = (bits[0] & needed).differs(needed)
        else:  # Passing on an array or a struct of which a part is set is common, and harmless.
            is_missing = functools.reduce(operator.or_, bits, code.word(0)).equals(0)
        is_missing &= Truth(code, known=bool(count))
        index = visit.indices[0] if visit.indices else ALL_ONES
        self._counters.add((access.source, variable), access, visit.is_valid & is_missing, index)

    def _needed_lanes(self, load: Instruction, value: int, lanes: Mapping[int, int]) -> int:
        """Return the mask of the lanes of a loaded vector that are really used through a value.

        `lanes` says at which position the value has each of them. To set some lanes of a vector, a
        compiler loads all of them and drops those.
        """
        module, needed = self._code.module, 0
        for user in self._code.usage.users.get(value, ()) if lanes else ():
            used, passed = [*lanes.values()], dict[int, int]()
            if user.opcode == Op.CompositeExtract:
                used = [lanes[x] for x in user.indexes if x in lanes]
            elif user.opcode == Op.CompositeInsert and user.object != value:
                used, passed = [], {x: y for x, y in lanes.items() if x not in user.indexes}
            elif user.opcode == Op.VectorShuffle:
                first, second, *_ = user.operands
                sources = {**lanes} if first == value else {}
                count = module.type_of(first).component_count
                sources |= {x + count: y for x, y in lanes.items() if second == value}
                used, passed = (
                    [],
                    {n: sources[x] for n, x in enumerate(user.components) if x in sources},
                )
            elif user.opcode == Op.Store and user.pointer == load.pointer:
                used = [lane for position, lane in lanes.items() if position != lane]
            needed |= sum({1 << lane for lane in used}) | self._needed_lanes(
                load, user.result, passed
            )
        return needed

    def before(self, place: Located) -> None:
        for argument, parameter in self._passed(place.instruction):
            is_followed, count = argument in self._marks, self._size_of(parameter)
            bits = self._read(argument, self._code.word(0), count) if is_followed else None
            self._write_whole(parameter, bits or self._filled(parameter, ALL_ONES))

    def after(self, place: Located) -> None:
        code = self._code
        for argument, parameter in self._passed(place.instruction):
            root = code.analysis.pointers.from_root(argument).variable
            if root == argument and root in self._marks:
                self._write_whole(root, self._read(parameter, code.word(0), self._size_of(root)))
            elif root in self._marks:
                self._write_whole(root, self._filled(root, ALL_ONES))

    def _passed(self, call: Instruction) -> list[tuple[int, int]]:
        if call.opcode != Op.FunctionCall:
            return []
        return [pair for pair in self._definitions.parameters_of(call) if pair[1] in self._marks]

    def _filled(self, pointer: int, word: int) -> _Bits:
        return [self._code.word(word)] * -(-self._size_of(pointer) // 32)

    def _word(self, variable: int, position: Word) -> int:
        code = self._code
        pointer = code.declare(Op.TypePointer, StorageClass.Private, code.uint)
        is_small = self._size_of(variable) <= 32  # A fixed index lets a driver use a register.
        index = code.constant(0) if is_small else position.id
        return code.emit(Op.AccessChain, pointer, self._marks[variable], index)

    def _spans(
        self, variable: int, first: Word, count: int
    ) -> Iterator[tuple[Word, Word, int, bool]]:
        """Yield the word, shift and mask of each 32 bits, and whether they may spill over."""
        for done in range(0, count, 32):
            width = min(count - done, 32)
            may_spill = self._size_of(variable) > 32 and width > 1 and (first & 31).known != 0
            yield (first + done) >> 5, first & 31, (1 << width) - 1, may_spill

    def _read(self, variable: int, first: Word, count: int) -> _Bits:
        def load(position: Word) -> Word:
            return Word(self._code, self._code.emit_uint(Op.Load, self._word(variable, position)))

        bits = []
        for position, shift, mask, may_spill in self._spans(variable, first, count):
            low = load(position) >> shift
            bits.append(
                (low | load(position + 1) << 1 << (shift ^ 31) if may_spill else low) & mask
            )
        return bits

    def _write(self, variable: int, first: Word, count: int, bits: _Bits) -> None:
        code = self._code

        def merge(position: Word, new: Word, mask: Word) -> None:
            word = self._word(variable, position)
            old = Word(code, code.emit_uint(Op.Load, word))
            code.add(Op.Store, word, (old & ~mask | new & mask).id)

        spans = self._spans(variable, first, count)
        for (position, shift, mask, may_spill), new in zip(spans, bits, strict=True):
            merge(position, new << shift, code.word(mask) << shift)
            if may_spill:
                merge(position + 1, new >> 1 >> (shift ^ 31), code.word(mask >> 1) >> (shift ^ 31))

    def _write_whole(self, variable: int, bits: _Bits) -> None:
        self._write(variable, self._code.word(0), self._size_of(variable), bits)

    def decode(self, dispatch: CheckedDispatch, log: LogWords) -> Iterator[Finding]:
        for access, failure in self._counters.failures(dispatch, log):
            [index], (_, what) = failure.details, dispatch.label_of(access, 0)
            part = "it" if index == ALL_ONES else f"index {index}"
            yield dispatch.finding(
                "uninitialised",
                access.source,
                f"uninitialised read of {what}: nothing wrote {part}, {failure}",
                index=None if index == ALL_ONES else index,
                invocation=failure.invocation,
            )
