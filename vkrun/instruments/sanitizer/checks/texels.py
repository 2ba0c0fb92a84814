"""Coordinates outside their images."""

from collections.abc import Iterator

from vkrun.instruments.findings import Finding
from vkrun.instruments.sanitizer.check import Check, CheckedDispatch, LogWords
from vkrun.instruments.sanitizer.checked_code import CheckedCode, VisitedAccess
from vkrun.instruments.sanitizer.counters import FailureCounters
from vkrun.spirv.analysis.accesses import Access
from vkrun.spirv.analysis.constants import signed
from vkrun.spirv.analysis.images import USED_WITH_SAMPLER
from vkrun.spirv.generated_grammar import Capability, Dim, ImageOperands, Op
from vkrun.spirv.host_features import ROBUST_IMAGES, ROBUST_READS, ROBUST_WRITES
from vkrun.spirv.module import Instruction
from vkrun.spirv.words import Word

_AXES = {Dim.Dim1D: 1, Dim.Dim2D: 2, Dim.Dim3D: 3, Dim.Cube: 2, Dim.Buffer: 1}
_OFFSETS = ImageOperands.ConstOffset | ImageOperands.Offset


class TexelCheck(Check):
    """Compares each coordinate with the size of its image. Sampling has no bounds."""

    def __init__(self, code: CheckedCode) -> None:
        self._code, self._counters = code, FailureCounters[tuple[Access, int]](code)

    def at_access(self, visit: VisitedAccess) -> None:
        code, access, module = self._code, visit.access, self._code.module
        if access.space != "image":
            return
        user = module.define(access.pointer) if access.pointer else access.instruction
        if access.pointer and user.opcode != Op.ImageTexelPointer:
            code.note_unchecked("has accesses through a pointer that is chosen at run time")
            return
        image, kind = user.image, module.type_of(user.image)
        if access.pointer:
            kind = module.define(kind.type)
            image = code.as_uniform_as(access.path, code.emit(Op.Load, kind.result, image))
        sizes, inside, texel = self._sizes(image, kind), code.true, code.word(0)
        coordinates = self._coordinates(user)[: len(sizes)]
        for coordinate, size in reversed(list(zip(coordinates, sizes, strict=True))):
            inside, texel = inside & (coordinate < size), texel * size + coordinate
        key = access.source, access.path.variable, access.writes, len(sizes)
        details = visit.row or 0, *coordinates, *sizes
        in_buffers = ROBUST_WRITES if access.writes else ROBUST_READS
        if (in_buffers if kind.dim == Dim.Buffer else ROBUST_IMAGES) not in code.host_features:
            self._counters.add(key, (access, len(sizes)), visit.is_valid & ~inside, *details)
        visit.is_valid &= inside
        visit.offset = texel

    def _sizes(self, image: int, kind: Instruction) -> list[Word]:
        code, count = self._code, _AXES[kind.dim] + kind.arrayed
        code.require(Capability.ImageQuery)
        result = code.declare(Op.TypeVector, code.uint, count) if count > 1 else code.uint
        if kind.sampled == USED_WITH_SAMPLER and kind.dim != Dim.Buffer:
            query = code.emit(Op.ImageQuerySizeLod, result, image, code.constant(0))
        else:
            query = code.emit(Op.ImageQuerySize, result, image)
        sizes = code.parts(query, count) if count > 1 else [Word(code, query)]
        if kind.dim == Dim.Cube:  # The third coordinate counts faces.
            return [*sizes[:2], sizes[-1] * 6 if kind.arrayed else code.word(6)]
        return sizes

    def _coordinates(self, user: Instruction) -> list[Word]:
        def words_of(value: int) -> list[Word]:
            return list(self._code.words_of(value, self._code.module.type_of(value)))

        coordinates = words_of(user.coordinate)
        if user.opcode == Op.ImageFetch and (mask := user.image_operands or 0) & _OFFSETS:
            offset = user.parameters[bool(mask & ImageOperands.Lod)]
            for axis, distance in enumerate(words_of(offset)):
                coordinates[axis] += distance
        return coordinates

    def decode(self, dispatch: CheckedDispatch, log: LogWords) -> Iterator[Finding]:
        for (access, axes), failure in self._counters.failures(dispatch, log):
            row, *words = failure.details
            index, size = [signed(word, 32) for word in words[:axes]], words[axes:]
            argument, what = dispatch.label_of(access, row)
            text = f"of {what}: texel {index}, size {size}"
            yield failure.out_of_bounds(
                dispatch, access, text, argument=argument, index=index, length=size
            )
