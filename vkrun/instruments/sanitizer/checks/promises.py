"""Accesses that break a promise on which a GPU's compiler relies: alignment, and uniformity."""

import math
from collections.abc import Iterator

from vkrun.instruments.findings import Finding
from vkrun.instruments.sanitizer.check import Check, CheckedDispatch, LogWords
from vkrun.instruments.sanitizer.checked_code import CheckedCode, VisitedAccess
from vkrun.instruments.sanitizer.counters import FailureCounters
from vkrun.instruments.sanitizer.extents import extent_of
from vkrun.spirv.analysis.accesses import (
    MATRIX_ACCESSES,
    Access,
    Located,
    SourceLine,
    memory_operands,
)
from vkrun.spirv.analysis.pointers import CHAINS, PointerPath
from vkrun.spirv.generated_grammar import ATOMIC_OPS, Decoration, MemoryAccess, Op, StorageClass
from vkrun.spirv.words import Word

_MATRIX_ALIGNMENT = 16  # Or the length of a row or a column, if that is less.
_HANDLES = Op.Load, Op.Image, Op.SampledImage, Op.ImageTexelPointer, Op.CopyObject
_OPAQUE = StorageClass.UniformConstant


class AlignmentCheck(Check):
    """Reports an address that is less aligned than its access says, or than a matrix needs."""

    def __init__(self, code: CheckedCode) -> None:
        self._code, self._counters = code, FailureCounters[Access](code)

    def at_access(self, visit: VisitedAccess) -> None:
        code, access = self._code, visit.access
        is_matrix = access.instruction.opcode in MATRIX_ACCESSES
        if not (
            access.space == "address" or (is_matrix and code.is_variable(access.path.variable))
        ):
            return
        extent = extent_of(code, access)
        if access.space == "address":
            position, _ = code.words_of(access.pointer, code.module.type_of(access.pointer))
        else:
            position = extent.offset(code, visit)
        mask, *parameters = memory_operands(access.instruction)
        alignment = parameters[0] if mask & MemoryAccess.Aligned else 1
        if access.instruction.opcode in ATOMIC_OPS:
            alignment = extent.layout.size
        elif extent.lines:
            alignment = math.gcd(_MATRIX_ALIGNMENT, extent.lines.nbytes)
            position |= extent.stride_of_lines(code) * extent.layout.size
        rest = position & alignment - 1
        key = access.source, access.writes
        self._counters.add(key, access, visit.is_valid & rest.differs(0), alignment, rest)

    def decode(self, dispatch: CheckedDispatch, log: LogWords) -> Iterator[Finding]:
        for access, failure in self._counters.failures(dispatch, log):
            alignment, rest = failure.details
            is_matrix = access.instruction.opcode in MATRIX_ACCESSES
            what = "the start or the stride of its matrix" if is_matrix else "its address"
            yield dispatch.finding(
                "undefined",
                access.source,
                f"this {access.kind} is undefined: {what} must be a multiple of {alignment} bytes, "
                f"and is only one of {rest & -rest}, {failure}",
                operation="a misaligned access",
                operands=[alignment, rest & -rest],
                invocation=failure.invocation,
            )


class DescriptorIndexCheck(Check):
    """Reports lanes of a subgroup that choose different descriptors without `NonUniform`.

    Some GPUs then give all of them the descriptor of one.
    """

    def __init__(self, code: CheckedCode) -> None:
        self._code, self._counters = code, FailureCounters[tuple[SourceLine, int]](code)

    def at_access(self, visit: VisitedAccess) -> None:
        access = visit.access
        if access.space == "buffer" and self._may_vary(access.path):
            self._test(access.source, access.path)

    def before(self, place: Located) -> None:
        code, chain = self._code, place.instruction
        if chain.opcode not in CHAINS or code.module.storage_class(chain.result) != _OPAQUE:
            return
        path = code.analysis.pointers.from_root(chain.result)
        if self._may_vary(path) and not self._is_marked(chain.result):
            # Lavapipe crashes when it is asked for the size of an image that may differ by lane.
            code.current = chain.replace(indexes=(self._test(place.source, path).id,))

    def _test(self, source: SourceLine, path: PointerPath) -> Word:
        """Emit the test of a path's first index, and return the index of the first lane."""
        code, site = self._code, (source, path.variable)
        first = code.in_first_lane(index := Word(code, code.as_uint(path.indices[0])))
        self._counters.add(site, site, index.differs(first), index)
        return first

    def _may_vary(self, path: PointerPath) -> bool:
        is_chosen = self._code.is_arrayed(path.variable) and bool(path.subscripts)
        return is_chosen and path.subscripts[0].value is None and not path.is_non_uniform

    def _is_marked(self, value: int) -> bool:
        """Return whether a pointer, or an image that comes from it, is marked `NonUniform`."""
        derived = (x.result for x in self._code.usage.users.get(value, ()) if x.opcode in _HANDLES)
        return self._code.module.has(value, Decoration.NonUniform) or any(
            map(self._is_marked, derived)
        )

    def decode(self, dispatch: CheckedDispatch, log: LogWords) -> Iterator[Finding]:
        for (source, variable), failure in self._counters.failures(dispatch, log):
            binding, _ = self._code.arguments[variable]
            yield dispatch.finding(
                "undefined",
                source,
                f"the index {failure.details[0]} into the descriptors of set {binding.set} binding "
                f"{binding.binding} is undefined: it differs within a subgroup, and is not marked "
                f"NonUniform (nonuniformEXT in GLSL), {failure}",
                operation="a varying descriptor index",
                operands=failure.details,
                invocation=failure.invocation,
            )
