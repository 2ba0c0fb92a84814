"""Coordinates outside their images."""

from collections.abc import Iterator

from vkrun.instruments.findings import Finding
from vkrun.instruments.sanitizer.check import Check, Inspection
from vkrun.instruments.sanitizer.code import CheckedCode, Visit
from vkrun.instruments.sanitizer.counters import Tallies
from vkrun.spirv.analysis.accesses import Access
from vkrun.spirv.analysis.constants import signed
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.module import Instruction
from vkrun.spirv.words import Word

_IMAGE_QUERY = 50  # A capability.
_CUBE, _BUFFER, _SAMPLED = 3, 5, 1  # Operands of OpTypeImage.
_AXES = {0: 1, 1: 2, 2: 3, _CUBE: 2, _BUFFER: 1}
_LEVEL, _OFFSETS = 0x2, 0x8 | 0x10  # Image operands.


class TexelCheck(Check):
    """Compares each coordinate with the size of its image. Sampling has no bounds."""

    def __init__(self, code: CheckedCode) -> None:
        self._code, self._tallies = code, Tallies[tuple[Access, int]](code)

    def at_access(self, visit: Visit) -> None:
        code, access, module = self._code, visit.access, self._code.module
        if access.space != "image":
            return
        taker = module.define(access.pointer) if access.pointer else access.instruction
        if access.pointer and taker.opcode != Op.ImageTexelPointer:
            code.notes["has accesses through a pointer that is chosen at run time"] = None
            return
        kind = (
            module.define(module.pointee(taker.image))
            if access.pointer
            else module.type_of(taker.image)
        )
        image = taker.image
        if access.pointer:
            image = code.as_uniform_as(access.path, code.emit(Op.Load, kind.result, image))
        sizes, inside, texel = self._sizes(image, kind), code.true, code.word(0)
        coordinates = self._coordinates(taker)[: len(sizes)]
        for coordinate, size in reversed(list(zip(coordinates, sizes, strict=True))):
            inside, texel = inside & (coordinate < size), texel * size + coordinate
        key = access.source, access.path.variable, access.writes, len(sizes)
        details = visit.row or 0, *coordinates, *sizes
        self._tallies.add(key, (access, len(sizes)), visit.counts & ~inside, *details)
        visit.counts &= inside
        visit.offset = texel

    def _sizes(self, image: int, kind: Instruction) -> list[Word]:
        code, count = self._code, _AXES[kind.dim] + kind.arrayed
        code.require(_IMAGE_QUERY)
        result = code.declare(Op.TypeVector, code.uint, count) if count > 1 else code.uint
        if kind.sampled == _SAMPLED and kind.dim != _BUFFER:
            query = code.emit(Op.ImageQuerySizeLod, result, image, code.constant(0))
        else:
            query = code.emit(Op.ImageQuerySize, result, image)
        sizes = code.parts(query, count) if count > 1 else [Word(code, query)]
        if kind.dim == _CUBE:  # The third coordinate counts faces.
            return [*sizes[:2], sizes[-1] * 6 if kind.arrayed else code.word(6)]
        return sizes

    def _coordinates(self, taker: Instruction) -> list[Word]:
        def words_of(value: int) -> list[Word]:
            return list(self._code.words_of(value, self._code.module.type_of(value)))

        coordinates = words_of(taker.coordinate)
        if taker.opcode == Op.ImageFetch and (mask := taker.image_operands or 0) & _OFFSETS:
            offset = taker.parameters[bool(mask & _LEVEL)]
            for axis, distance in enumerate(words_of(offset)):
                coordinates[axis] += distance
        return coordinates

    def at_end(self) -> None:
        self._tallies.flush()

    def read(self, inspection: Inspection) -> Iterator[Finding]:
        for (access, axes), failure in self._tallies.failures(inspection):
            row, *words = failure.details
            index, size = [signed(word, 32) for word in words[:axes]], words[axes:]
            argument, what = inspection.memory(access, row)
            verb = "write" if access.writes else "read"
            yield inspection.finding(
                "out_of_bounds",
                access.source,
                f"out-of-bounds {verb} of {what}: texel {index}, size {size}, {failure}",
                access=verb,
                argument=argument,
                index=index,
                length=size,
                invocation=failure.invocation,
            )
