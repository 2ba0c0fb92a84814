"""Following a pointer back to the variable that it points into."""

from collections.abc import Iterator
from typing import NamedTuple

from vkrun.spirv.analysis.constants import Constants
from vkrun.spirv.generated_grammar import Decoration, Op
from vkrun.spirv.module import Instruction, Module, Words, malformed

CHAINS = frozenset([Op.AccessChain, Op.InBoundsAccessChain])
_COMPOSITES = (
    *(Op.TypeArray, Op.TypeRuntimeArray, Op.TypeVector, Op.TypeMatrix, Op.TypeStruct),
    Op.TypeCooperativeMatrixKHR,
)


class Subscript(NamedTuple):
    """One index of an access chain."""

    id: int
    value: int | None  # None unless the index is a constant.
    composite: Instruction  # The type that it selects from.
    length: int | None  # None for a runtime array, and for a cooperative matrix.

    @property
    def is_safe(self) -> bool:
        return self.value is not None and self.length is not None and self.value < self.length


class PointerPath(NamedTuple):
    """A pointer, as a variable and the indices that lead from it."""

    variable: int
    subscripts: list[Subscript]
    is_non_uniform: bool = False  # Whether the lanes of a subgroup may reach different descriptors.

    @property
    def indices(self) -> list[int]:
        return [subscript.id for subscript in self.subscripts]

    def is_last_member(self, level: int) -> bool:
        """Return whether the subscript at this level indexes the block's last member."""
        block = self.subscripts[0]
        is_block = block.composite.opcode == Op.TypeStruct
        return level == 1 and is_block and block.value == len(block.composite.member_types) - 1


class Pointers:
    """The paths of a module's pointers. Each is traced once."""

    def __init__(self, module: Module, constants: Constants) -> None:
        self._module, self._constants = module, constants
        self._paths: dict[int, PointerPath | None] = {}

    def trace(self, pointer: int) -> PointerPath | None:
        """Return a pointer's path, or None if it is a parameter or is chosen at run time."""
        if pointer not in self._paths:
            root = self._module.define(self._walk_back(pointer)[0])
            self._paths[pointer] = self.from_root(pointer) if root.opcode == Op.Variable else None
        return self._paths[pointer]

    def from_root(self, pointer: int) -> PointerPath:
        """Return a pointer's path, which may start at any pointer that no chain leads to."""
        root, indices, chains = self._walk_back(pointer)
        subscripts = list(self._subscripts(self._module.pointee(root), indices))
        # Compilers differ in what they mark, and only the first index can choose a descriptor.
        is_marked = any(self._module.has(x, Decoration.NonUniform) for x in (*chains, *indices[:1]))
        return PointerPath(root, subscripts, is_marked)

    def _walk_back(self, pointer: int) -> tuple[int, Words, set[int]]:
        """Return the pointer's root, all the indices from there, and the pointers on the way."""
        indices: Words = ()
        seen = set()
        source = self._module.define(pointer)
        while source.opcode in CHAINS or source.opcode == Op.CopyObject:
            if source.result in seen:
                raise malformed(f"the pointer %{pointer} is derived from itself")
            seen.add(source.result)
            base, *own_indices = source.operands
            indices = (*own_indices, *indices)
            source = self._module.define(base)
        return source.result, indices, seen

    def _subscripts(self, current: int, indices: Words) -> Iterator[Subscript]:
        for index in indices:
            composite = self._module.define(current, *_COMPOSITES)
            length: int | None
            match composite.opcode:
                case Op.TypeStruct:
                    member, length = self._constants.integer(index), len(composite.member_types)
                    if member >= length:
                        raise malformed(f"the struct %{current} has no member {member}")
                    current = composite.member_types[member]
                case Op.TypeArray:
                    length = self._constants.integer(composite.length)
                    current = composite.element_type
                case Op.TypeRuntimeArray:
                    length, current = None, composite.element_type
                case Op.TypeVector:
                    length, current = composite.component_count, composite.component_type
                case Op.TypeCooperativeMatrixKHR:
                    length, current = None, composite.component_type
                case _:
                    length, current = composite.column_count, composite.column_type
            yield Subscript(index, self._constants.bits(index), composite, length)
