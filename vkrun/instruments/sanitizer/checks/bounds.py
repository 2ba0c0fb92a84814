"""Indices outside their arrays: in buffers, workgroup memory, locals and push constants."""

import operator
from collections.abc import Iterator

from vkrun.instruments.findings import Finding
from vkrun.instruments.sanitizer.check import Check, Inspection
from vkrun.instruments.sanitizer.code import CheckedCode, Visit
from vkrun.instruments.sanitizer.counters import Tallies
from vkrun.instruments.sanitizer.extents import extent_of
from vkrun.spirv.analysis.accesses import MASKED, MATRIX_ACCESSES, Access
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.passes.confine import runtime_length
from vkrun.spirv.words import Truth, Word


class BoundsCheck(Check):
    """Reports an index that is outside its array. Where it could do harm, 0 takes its place."""

    def __init__(self, code: CheckedCode) -> None:
        self._code, self._tallies = code, Tallies[Access](code)
        for access in code.accesses:
            if access.space in ("buffer", "workgroup") and not code.is_variable(
                access.path.variable
            ):
                code.notes["has accesses through a pointer that is chosen at run time"] = None
                code.misses_writes |= access.writes

    def at_access(self, visit: Visit) -> None:
        code, access = self._code, visit.access
        root, given = access.path.variable, list(visit.indices)
        if root in code.arguments:
            visit.row = code.word(code.arguments[root][1].start)
        visit.counts = self._is_wanted(access)
        for level in range(len(given)):
            if (length := self._length(visit, level)) is not None:
                self._guard(visit, level, length)
            if visit.row and not level and code.is_arrayed(root):
                visit.row += visit.indices[0]
        if access.space != "image" and any(map(operator.is_not, given, visit.indices)):
            pairs = zip(access.path.subscripts, given, visit.indices, strict=True)
            indices = [subscript.id if old is new else new.id for subscript, old, new in pairs]
            safe = code.chain(code.module.define(access.pointer).result_type, access.path, indices)
            code.current = code.current.replace_id(access.pointer, safe)

    def _is_wanted(self, access: Access) -> Truth:
        """A masked lane reads the first element and drops it, since that needs no branch."""
        code = self._code
        if code.module.name(access.pointer) == MASKED:
            choice = code.module.define(access.path.subscripts[-1].id)
            if choice.opcode == Op.Select:
                return Truth(code, choice.condition)
        return code.true

    def _length(self, visit: Visit, level: int) -> Word | None:
        """None if this index needs no check here."""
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
            return code.kept(
                key, lambda: Word(code, runtime_length(code.analysis, code, path, outer))
            )
        return Word(code, runtime_length(code.analysis, code, path, outer))

    @staticmethod
    def _starts_a_matrix(visit: Visit, level: int) -> bool:
        return (
            visit.access.instruction.opcode in MATRIX_ACCESSES and level == len(visit.indices) - 1
        )

    def _guard(self, visit: Visit, level: int, length: Word) -> None:
        code, access = self._code, visit.access
        index = reported = visit.indices[level]
        if is_matrix := self._starts_a_matrix(visit, level):
            extent = extent_of(code, access)
            last = index + (extent.reach(code) - 1) // extent.layout.size
            reported = (index < length).choose(last, index)
        inside = reported < length
        key = access.source, access.path.variable, access.writes
        self._tallies.add(key, access, visit.counts & ~inside, reported, length, visit.row or 0)
        visit.counts &= inside
        # The runtime keeps any other index into a buffer from doing harm.
        if access.space != "buffer" or is_matrix or not level:
            visit.indices[level] = inside.choose(index, 0)

    def at_end(self) -> None:
        self._tallies.flush()

    def read(self, inspection: Inspection) -> Iterator[Finding]:
        for access, failure in self._tallies.failures(inspection):
            index, length, row = failure.details
            argument, what = inspection.memory(access, row)
            if access.space == "address":
                argument, what = None, "an array behind a pointer"
            shown = f"{index} ({index - (1 << 32)} if signed)" if index >= 1 << 31 else str(index)
            verb = "write" if access.writes else "read"
            yield inspection.finding(
                "out_of_bounds",
                access.source,
                f"out-of-bounds {verb} of {what}: index {shown}, length {length}, {failure}",
                access=verb,
                argument=argument,
                index=index,
                length=length,
                invocation=failure.invocation,
            )
