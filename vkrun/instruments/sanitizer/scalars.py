"""Numbering the scalars of a type, for checks that keep a fact about each scalar of a variable."""

import functools
from collections.abc import Iterable

from vkrun.instruments.sanitizer.checked_code import CheckedCode, VisitedAccess
from vkrun.spirv.analysis.pointers import PointerPath
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.words import Word


class ScalarNumbering:
    """Counts scalars in the order of their declaration. A cooperative matrix counts as one."""

    def __init__(self, code: CheckedCode) -> None:
        self._code = code
        self.count = functools.cache(self._count)

    def _count(self, type_id: int) -> int:
        kind = self._code.module.define(type_id)
        if kind.opcode == Op.TypeStruct:
            return sum(map(self.count, kind.member_types))
        element, length = self._elements_of(type_id)
        return length * self.count(element) if length else 1

    def _elements_of(self, type_id: int) -> tuple[int, int]:
        """Return the type and the number of the elements. The number is 0 if there are none."""
        kind = self._code.module.define(type_id)
        if kind.opcode == Op.TypeArray:
            return kind.element_type, self._code.analysis.constants.integer(kind.length)
        if kind.opcode in (Op.TypeMatrix, Op.TypeVector):
            element, length = kind.operands
            return element, length
        return type_id, 0

    def behind(self, pointer: int) -> int:
        """Return the number of scalars that a pointer points to."""
        return self.count(self._code.module.pointee(pointer))

    def part(self, type_id: int, indices: Iterable[int]) -> slice:
        """Return the scalars of the part of a composite that some literal indices choose."""
        first = 0
        for index in indices:
            kind = self._code.module.define(type_id)
            if kind.opcode == Op.TypeStruct:
                first += sum(map(self.count, kind.member_types[:index]))
                type_id = kind.member_types[index]
            else:
                type_id, length = self._elements_of(type_id)
                first += index * self.count(type_id) if length else 0
        return slice(first, first + self.count(type_id))

    def first_of(self, visit: VisitedAccess) -> Word:
        """Emit the number, in its variable, of the first scalar that an access reaches."""
        return self.first_along(visit.access.path, visit.indices)

    def first_along(self, path: PointerPath, indices: Iterable[Word]) -> Word:
        """Emit the number of the first scalar at the end of a path, given its indices."""
        first = self._code.word(0)
        for subscript, index in zip(path.subscripts, indices, strict=True):
            composite = subscript.composite
            if composite.opcode == Op.TypeStruct:
                first += self.part(composite.result, [subscript.value or 0]).start
            elif subscript.length:
                first += index * (self.count(composite.result) // subscript.length)
        return first
