"""Indices outside their arrays, in buffers and in workgroup memory."""

from collections.abc import Iterator
from typing import NamedTuple

from vkrun.base.errors import counted, printable, quoted
from vkrun.devtools.sanitizer.check import Check, Finding, Inspection
from vkrun.devtools.sanitizer.matrices import MATRIX_ACCESSES, lines_of
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.passes.confine import runtime_length
from vkrun.spirv.passes.instrument import SCRAP_WORD, Instrumenter, MemoryAccess


class _Site(NamedTuple):
    """The place in the kernel of one checked index."""

    argument: int | None  # The first one of its binding, or None for workgroup memory.
    name: str | None
    writes: bool
    source: tuple[str, int] | None


class _Failure(NamedTuple):
    """A site's words in the log. The first invocation that fails there fills them."""

    times: int
    position: int
    length: int
    x: int
    y: int
    z: int
    descriptor: int


class BoundsCheck(Check):
    """Reports an index that is outside its array, and uses 0 in its place. It adds no branch."""

    def at_access(self, code: Instrumenter, access: MemoryAccess) -> None:
        site = _Site(min(access.arguments, default=None), access.name, access.writes, code.source)
        descriptor, indices = code.constant(0), access.indices
        for level, subscript in enumerate(access.path.subscripts):
            chooses_buffer = access.is_arrayed and not level
            is_matrix = access.instruction.opcode in MATRIX_ACCESSES and level == len(indices) - 1
            if is_matrix or not subscript.is_safe:
                if chooses_buffer:
                    length = code.constant(len(access.arguments))
                elif subscript.length is None:
                    length = runtime_length(code.analysis, code, access.path, indices[:level])
                else:
                    length = code.constant(subscript.length)
                index = code.as_uint(subscript.id)
                reach = _reach_of_matrix(code, access) if is_matrix else None
                indices[level] = self._guard(code, site, index, length, descriptor, reach)
            if chooses_buffer:
                descriptor = code.index_at(access, level)

    def _guard(
        self,
        code: Instrumenter,
        site: _Site,
        index: int,
        length: int,
        descriptor: int,
        reach: int | None,
    ) -> int:
        """Emit the test of an index, and give a safe one."""
        uint, boolean, constant = code.emit_uint, code.emit_bool, code.constant
        record = code.reserve(self, len(_Failure._fields), site)
        reported, inside = index, boolean(Op.ULessThan, index, length)
        if reach is not None:
            reported = uint(Op.Select, inside, uint(Op.IAdd, index, reach), index)
            inside = boolean(Op.ULessThan, reported, length)
        failures = uint(Op.Select, inside, constant(0), constant(1))
        earlier = code.log_atomically(Op.AtomicIAdd, constant(record), failures)
        silent = boolean(Op.LogicalOr, inside, boolean(Op.INotEqual, earlier, constant(0)))
        for offset, value in enumerate([reported, length, *code.invocation(), descriptor], 1):
            word = uint(Op.Select, silent, constant(SCRAP_WORD), constant(record + offset))
            code.add(Op.Store, code.log_word(word), value)
        return uint(Op.Select, inside, index, constant(0))

    def read(self, inspection: Inspection) -> Iterator[Finding]:
        reported = set()
        for site, words in inspection.records(self):
            failure = _Failure(*words.tolist())
            if failure.times and site not in reported:
                reported.add(site)
                yield _finding(inspection, site, failure)


def _reach_of_matrix(code: Instrumenter, access: MemoryAccess) -> int:
    """Emit how many array elements the last one of a matrix lies behind its first."""
    lines, analysis = lines_of(code, access.instruction), code.analysis
    element = analysis.layouts.layout(analysis.module.pointee(access.pointer)).type.size
    last_line = code.emit_uint(Op.IMul, lines.stride, code.constant(lines.number - 1))
    return code.emit_uint(Op.IAdd, last_line, code.constant((lines.nbytes - 1) // element))


def _finding(inspection: Inspection, site: _Site, failure: _Failure) -> Finding:
    argument, what = None, "workgroup memory" + (f" {quoted(site.name)}" if site.name else "")
    if site.argument is not None:
        argument, what = inspection.name(site.argument + failure.descriptor)
    index, invocation = failure.position, (failure.x, failure.y, failure.z)
    shown = f"{index} ({index - (1 << 32)} if signed)" if index >= 1 << 31 else str(index)
    access = "write" if site.writes else "read"
    place, line = "", None
    if site.source:
        file, line = site.source
        file = inspection.step.step.kernel if file in ("", "stdin") else file
        place = f"{printable(file)}:{line}: "
    message = (
        f"{place}out-of-bounds {access} of {what}: index {shown}, length {failure.length}, "
        f"in invocation {invocation} ({counted(failure.times, 'time')} in all)"
    )
    details = {"access": access, "argument": argument, "index": index, "length": failure.length}
    return Finding("out_of_bounds", message, details | {"invocation": invocation, "line": line})
