"""Indices outside their arrays: in buffers, workgroup memory, locals and push constants."""

import operator
from collections.abc import Iterator

from vkrun.instruments.findings import Finding
from vkrun.instruments.sanitizer.check import Check, CheckedDispatch, LogWords
from vkrun.instruments.sanitizer.checked_code import CheckedCode, VisitedAccess
from vkrun.instruments.sanitizer.counters import FailureCounters
from vkrun.instruments.sanitizer.extents import extent_of
from vkrun.spirv.analysis.accesses import DIMENSION, MASKED, MATRIX_ACCESSES, Access, Located
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.host_features import ROBUST_READS, ROBUST_WRITES
from vkrun.spirv.module import Instruction
from vkrun.spirv.passes.index_clamping import runtime_length
from vkrun.spirv.words import Truth, Word

_Site = tuple[Access, int | None]  # With the dimension, for a lowered memref.


class BoundsCheck(Check):
    """Reports an index that is outside its array. Where it could do harm, 0 takes its place."""

    def __init__(self, code: CheckedCode) -> None:
        self._code, self._counters = code, FailureCounters[_Site](code)
        self._dimensions = FailureCounters[_Site](code)
        self._next_access: dict[int, Access | None] = {}  # For each comparison.
        for places in code.places.values():
            following = None
            for instruction, _, accesses in reversed(places):
                following = next((x for x in accesses if x.path.subscripts), following)
                if instruction.opcode == Op.ULessThan:
                    self._next_access[instruction.result] = following
        for access in code.accesses:
            if access.space in ("buffer", "workgroup") and not code.is_variable(
                access.path.variable
            ):
                code.note_unchecked("has accesses through a pointer that is chosen at run time")
                code.misses_writes |= access.writes

    def at_access(self, visit: VisitedAccess) -> None:
        code, access = self._code, visit.access
        root, given = access.path.variable, list(visit.indices)
        if root in code.arguments:
            visit.row = code.word(code.arguments[root][1].start)
        visit.is_valid = self._is_wanted(access)
        for level in range(len(given)):
            if (length := self._length(visit, level)) is not None:
                self._check_index(visit, level, length)
            if visit.row and not level and code.is_arrayed(root):
                visit.row += visit.indices[0]
        if access.space != "image" and any(map(operator.is_not, given, visit.indices)):
            pairs = zip(access.path.subscripts, given, visit.indices, strict=True)
            indices = [subscript.id if old is new else new.id for subscript, old, new in pairs]
            safe = code.chain(code.module.define(access.pointer).result_type, access.path, indices)
            code.current = code.current.replace_id(access.pointer, safe)

    def _is_wanted(self, access: Access) -> Truth:
        """Return false for a masked lane, which reads the first element only to avoid a branch."""
        code = self._code
        if code.module.name(access.pointer) == MASKED:
            choice = code.module.define(access.path.subscripts[-1].id)
            if choice.opcode == Op.Select:
                return Truth(code, choice.condition)
        return code.true

    def _length(self, visit: VisitedAccess, level: int) -> Word | None:
        """Emit the length that one index must stay below, or return None if it needs no check."""
        code, path = self._code, visit.access.path
        subscript = path.subscripts[level]
        if subscript.is_safe and not self._starts_a_matrix(visit, level):
            return None
        if code.is_arrayed(path.variable) and not level:
            return code.word(len(code.arguments[path.variable][1]))
        if subscript.length is not None:
            return code.word(subscript.length)
        if visit.access.space != "buffer" or not level:
            return None
        outer = [index.id for index in visit.indices[: level - 1]] + [path.indices[level - 1]]
        if level == 1 and path.variable in code.arguments:
            key = "length", path.variable
            return code.computed_once(
                key, lambda: Word(code, runtime_length(code.analysis, code, path, outer))
            )
        return Word(code, runtime_length(code.analysis, code, path, outer))

    @staticmethod
    def _starts_a_matrix(visit: VisitedAccess, level: int) -> bool:
        return (
            visit.access.instruction.opcode in MATRIX_ACCESSES and level == len(visit.indices) - 1
        )

    def _check_index(self, visit: VisitedAccess, level: int, length: Word) -> None:
        """Emit the check of one index."""
        code, access = self._code, visit.access
        index = reported = visit.indices[level]
        if is_matrix := self._starts_a_matrix(visit, level):
            extent = extent_of(code, access)
            last = index + (extent.reach(code) - 1) // extent.layout.size
            reported = (index < length).choose(last, index)
        inside = reported < length
        key = access.source, access.path.variable, access.writes
        if not self._is_spared(access, level):
            fails = visit.is_valid & ~inside
            self._counters.add(key, (access, None), fails, reported, length, visit.row or 0)
        visit.is_valid &= inside
        # The runtime keeps any other index into a buffer from doing harm.
        if access.space != "buffer" or is_matrix or not level:
            visit.indices[level] = inside.choose(index, 0)

    def _is_spared(self, access: Access, level: int) -> bool:
        """Return whether the host's robust access defines what happens past a buffer's end."""
        code, is_unsized = self._code, access.path.subscripts[level].length is None
        needed = ROBUST_WRITES if access.writes else ROBUST_READS
        is_plain = access.space == "buffer" and access.instruction.opcode not in MATRIX_ACCESSES
        return is_plain and is_unsized and bool(level) and needed in code.host_features

    def before(self, place: Located) -> None:
        name = self._code.module.name(place.instruction.result) or ""
        _, is_marked, dimension = name.partition(DIMENSION)
        if place.instruction.opcode == Op.ULessThan and is_marked and dimension.isdecimal():
            self._check_dimension(place.instruction, int(dimension))

    def _check_dimension(self, comparison: Instruction, dimension: int) -> None:
        """Emit the check of an index of a lowered memref. It belongs to the next access."""
        code, access = self._code, self._next_access.get(comparison.result)
        index, length = (Word(code, code.as_uint(each)) for each in comparison.operands)
        if access:
            _, rows = code.arguments.get(access.path.variable, (None, [0]))
            key = access.source, access.path.variable, access.writes, dimension
            self._dimensions.add(
                key, (access, dimension), ~(index < length), index, length, rows[0]
            )

    def decode(self, dispatch: CheckedDispatch, log: LogWords) -> Iterator[Finding]:
        exact = [*self._dimensions.failures(dispatch, log)]
        explained = {(access.source, access.path.variable) for (access, _), _ in exact}
        for (access, dimension), failure in (*exact, *self._counters.failures(dispatch, log)):
            if dimension is None and (access.source, access.path.variable) in explained:
                continue
            index, length, row = failure.details
            argument, what = dispatch.label_of(access, row)
            if access.space == "address":
                argument, what = None, "an array behind a pointer"
            shown = f"{index} ({index - (1 << 32)} if signed)" if index >= 1 << 31 else str(index)
            text = f"of {what}: index {shown}, length {length}"
            text += "" if dimension is None else f" in dimension {dimension}"
            yield failure.out_of_bounds(
                dispatch, access, text, argument=argument, index=index, length=length
            )
