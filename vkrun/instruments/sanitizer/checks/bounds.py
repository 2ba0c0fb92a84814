"""Indices outside their arrays: in buffers, workgroup memory, locals and push constants."""

import operator
from collections.abc import Iterator

from vkrun.instruments.findings import Finding
from vkrun.instruments.sanitizer.check import Check, CheckedDispatch, LogWords
from vkrun.instruments.sanitizer.checked_code import CheckedCode, VisitedAccess
from vkrun.instruments.sanitizer.counters import FailureCounters
from vkrun.instruments.sanitizer.extents import extent_of
from vkrun.spirv.analysis.accesses import MASKED, MATRIX_ACCESSES, Access
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.passes.index_clamping import runtime_length
from vkrun.spirv.words import Truth, Word


class BoundsCheck(Check):
    """Reports an index that is outside its array. Where it could do harm, 0 takes its place."""

    def __init__(self, code: CheckedCode) -> None:
        self._code, self._counters = code, FailureCounters[Access](code)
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
        self._counters.add(key, access, visit.is_valid & ~inside, reported, length, visit.row or 0)
        visit.is_valid &= inside
        # The runtime keeps any other index into a buffer from doing harm.
        if access.space != "buffer" or is_matrix or not level:
            visit.indices[level] = inside.choose(index, 0)

    def decode(self, dispatch: CheckedDispatch, log: LogWords) -> Iterator[Finding]:
        for access, failure in self._counters.failures(dispatch, log):
            index, length, row = failure.details
            argument, what = dispatch.label_of(access, row)
            if access.space == "address":
                argument, what = None, "an array behind a pointer"
            shown = f"{index} ({index - (1 << 32)} if signed)" if index >= 1 << 31 else str(index)
            text = f"of {what}: index {shown}, length {length}"
            yield failure.out_of_bounds(
                dispatch, access, text, argument=argument, index=index, length=length
            )
