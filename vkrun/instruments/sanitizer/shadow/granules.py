"""Which cells of the shadow an access touches, and the other way round."""

from collections.abc import Iterator

from vkrun.instruments.sanitizer.check import CheckedDispatch
from vkrun.instruments.sanitizer.checked_code import ROW, CheckedCode, VisitedAccess
from vkrun.instruments.sanitizer.extents import MAX_SCALARS, extent_of
from vkrun.instruments.sanitizer.shadow.memory import Shadow
from vkrun.spirv.analysis.accesses import Access
from vkrun.spirv.words import Truth, Word


class Granules:
    """Maps accesses to cells. A cell goes by the position of its first word in the log."""

    def __init__(self, code: CheckedCode, subgroup_size: int) -> None:
        self._code, self._subgroup_size = code, subgroup_size

    def count(self, access: Access, shadow: Shadow) -> int:
        """Return how many cells one invocation checks for an access."""
        if access.space == "image":
            return 1
        if lines := extent_of(self._code, access).lines:
            return -(-(lines.nbytes // shadow.granule * lines.number) // self._subgroup_size)
        return len(self._starts(access, shadow))

    def cells(self, visit: VisitedAccess, shadow: Shadow) -> Iterator[tuple[Word, Truth]]:
        """Emit each cell that an access covers, and whether that is valid and in the shadow."""
        code = self._code
        for granule, is_valid in self._granules(visit, shadow):
            if visit.row is None:
                start = code.slab + shadow.start
            else:
                granule -= code.row_field(visit.row, ROW.first_cell)
                is_valid &= granule < code.row_field(visit.row, ROW.cells)
                start = code.row_field(visit.row, ROW.shadow)
            yield start + granule * shadow.cell_words, is_valid

    def word_number(self, visit: VisitedAccess, shadow: Shadow) -> Word:
        """Emit a number for the word that an atomic reaches. Its neighbour has the next one."""
        code, start = self._code, self._offset(visit)
        origin = code.row_field(visit.row, ROW.origin) if visit.row else code.word(shadow.start)
        return origin + (start if visit.access.space == "image" else start >> 2)

    def locate(
        self, dispatch: CheckedDispatch, access: Access, shadow: Shadow, cell: int
    ) -> tuple[int, int]:
        """Return the row of the memory that a cell stands for, and the offset in that memory."""
        if access.space == "workgroup":
            word = (cell - dispatch.parameters["slabs"]) % self._code.slab_words - shadow.start
            return 0, word // shadow.cell_words * shadow.granule
        others = range(self._code.argument_count, len(dispatch.rows))
        _, rows = self._code.arguments.get(access.path.variable, (None, others))
        for row in rows:
            fields, memory = dispatch.rows[row].tolist(), dispatch.memory[row]
            number = (cell - fields[ROW.shadow]) // shadow.cell_words
            offset = (number + fields[ROW.first_cell]) % 2**32 * shadow.granule
            if 0 <= number < fields[ROW.cells] and offset < memory.size:
                break
        return row, offset

    def _offset(self, visit: VisitedAccess) -> Word:
        if visit.offset or visit.access.space == "image":
            return visit.offset or self._code.word(0)
        return extent_of(self._code, visit.access).offset(self._code, visit)

    def _starts(self, access: Access, shadow: Shadow) -> list[int]:
        """Return the number of each granule that an access covers, counted from its first."""
        scalars = extent_of(self._code, access).scalars
        bytes_ = (x for offset, size in scalars for x in range(offset, offset + size))
        starts = [x // shadow.granule for x in bytes_ if not x % shadow.granule]
        return starts if len(scalars) <= MAX_SCALARS else []

    def _granules(self, visit: VisitedAccess, shadow: Shadow) -> Iterator[tuple[Word, Truth]]:
        code, first = self._code, self._offset(visit) // shadow.granule
        if visit.access.space == "image":
            yield first, visit.is_valid
        elif lines := (extent := extent_of(code, visit.access)).lines:
            # The lanes take a matrix's granules in turn. Only the driver knows the true layout.
            in_line = lines.nbytes // shadow.granule
            stride = extent.stride_of_lines(code) * extent.layout.size // shadow.granule
            for start in range(0, total := in_line * lines.number, self._subgroup_size):
                piece = code.lane % self._subgroup_size + start
                granule = first + piece // in_line * stride + piece % in_line
                yield granule, visit.is_valid & (piece < total)
        else:
            yield from ((first + x, visit.is_valid) for x in self._starts(visit.access, shadow))
