"""Proving from the grid alone that a kernel stays inside its buffers.

Each integer gets the largest value that it can take, if it is built from constants and the
invocation's position, and lies between 0 and 2^31 at every step. So signs and wrapping never
matter. Branches, loops and loaded data prove nothing.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from vkrun.base.errors import InputError
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.analysis.pointers import PointerPath
from vkrun.spirv.analysis.usage import ESCAPES
from vkrun.spirv.generated_grammar import BuiltIn, Decoration, Op, StorageClass
from vkrun.spirv.interface import EntryPoint
from vkrun.spirv.module import Instruction

_LIMIT = 1 << 31
_MAX_GRIDS = 64
_COPIES = Op.CopyObject, Op.Bitcast, Op.UConvert, Op.SConvert
# These give the largest result from the largest values of both operands.
_GROWING: dict[int, Callable[[int, int], int]] = {
    Op.IAdd: operator.add,
    Op.IMul: operator.mul,
    Op.BitwiseAnd: min,
    Op.ShiftLeftLogical: lambda a, b: a << b if b < 32 else _LIMIT,
}
# These need a second operand that is a constant above 0.
_BY_CONSTANT: dict[int, Callable[[int, int], int]] = {
    **dict.fromkeys([Op.UDiv, Op.SDiv], operator.floordiv),
    **dict.fromkeys([Op.UMod, Op.SMod, Op.SRem], lambda a, b: min(a, b - 1)),
    **dict.fromkeys(
        [Op.ShiftRightLogical, Op.ShiftRightArithmetic], lambda a, b: a >> b if b < 32 else _LIMIT
    ),
}
_Positions = dict[int | None, list[int]]  # By built-in, the largest value of each component.


class IndexedArray(NamedTuple):
    """An array, a vector or a matrix at any depth of a buffer."""

    members: tuple[int | None, ...]  # The members that lead to it, with None for each outer array.
    length: int | None  # None if the buffer's size decides it.


class Bounds:
    """Proves for which grids and buffer sizes an entry point needs no bounds checks."""

    def __init__(self, analysis: Analysis, entry: EntryPoint) -> None:
        self._module, self._constants, self._entry = analysis.module, analysis.constants, entry
        self._usage = analysis.usage(entry.function)
        self._pointers = analysis.pointers
        # A pointer to a cooperative matrix shows where it starts, but not how far it reaches.
        is_traceable = not any(self._module.find(Op.TypeCooperativeMatrixKHR)) and all(
            binding.array_size == len(binding.variables) == 1
            and not self._usage.access(binding.variables[0]) & ESCAPES
            for binding in entry.bindings
        )
        # Results are kept, since a recorded or validated launch asks each time that it runs.
        self._lengths_by_grid: dict[tuple[int, ...], dict[int, int] | None] = {}
        try:  # A proof that fails for one workgroup fails for every grid.
            self._is_provable = is_traceable and self._lengths((1, 1, 1)) is not None
        except InputError:  # A local array may have a length that only the driver works out.
            self._is_provable = False

    def hold(self, grid: tuple[int, ...], sizes: Sequence[int]) -> bool:
        """Return whether no access can leave its array. `sizes` has the bytes of each binding."""
        if not (self._is_provable and all(grid)):
            return False
        known = self._lengths_by_grid
        try:
            lengths = known[grid]
        except KeyError:
            if len(known) >= _MAX_GRIDS:
                known.clear()
            lengths = known[grid] = self._lengths(grid)
        return lengths is not None and all(
            binding.min_size + binding.stride * lengths.get(binding.variables[0], 0) <= size
            for binding, size in zip(self._entry.bindings, sizes, strict=True)
        )

    def reach(self, grid: Sequence[int]) -> dict[int | None, dict[IndexedArray, int]]:
        """Return how many elements of each array a grid may reach, by the variable of its buffer.

        A buffer is left out if any access to it has an index that the grid does not settle.
        """
        largest = self._largest_values(grid)
        reached: dict[int | None, dict[IndexedArray, int]] = {
            binding.variables[0]: {}
            for binding in self._entry.bindings
            if binding.block
            and binding.array_size == len(binding.variables) == 1
            and not self._usage.access(binding.variables[0]) & ESCAPES
        }
        for instruction in self._usage.instructions():
            for pointer, _ in self._usage.pointers_of(instruction):
                if (path := self._pointers.trace(pointer)) is None:
                    return {}
                members: tuple[int | None, ...] = ()
                for subscript in path.subscripts:
                    is_member = subscript.composite.opcode == Op.TypeStruct
                    if (index := self._value(subscript.id, largest)) is None:
                        reached.pop(path.variable, None)
                    elif path.variable in reached and not is_member:
                        arrays = reached[path.variable]
                        array = IndexedArray(members, subscript.length)
                        arrays[array] = max(arrays.get(array, 0), index + 1)
                    members += (index if is_member else None,)
        return reached

    def _lengths(self, grid: Sequence[int]) -> dict[int, int] | None:
        """Return how many elements of each variable's runtime array may be reached."""
        largest, lengths = self._largest_values(grid), dict[int, int]()
        for instruction in self._usage.instructions():
            for pointer, _ in self._usage.pointers_of(instruction):
                path = self._pointers.trace(pointer)
                if path is None:
                    return None
                for level, subscript in enumerate(path.subscripts):
                    index = self._value(subscript.id, largest)
                    if index is None or (
                        subscript.length is not None and index >= subscript.length
                    ):
                        return None
                    if subscript.length is None:
                        if not self._is_sized_by_argument(path, level):
                            return None
                        lengths[path.variable] = max(lengths.get(path.variable, 0), index + 1)
        return lengths

    def _is_sized_by_argument(self, path: PointerPath, level: int) -> bool:
        return path.is_last_member(level) and any(
            binding.stride and binding.variables == (path.variable,)
            for binding in self._entry.bindings
        )

    def _largest_values(self, grid: Sequence[int]) -> dict[int, int]:
        x, y, z = local = self._entry.local_size
        positions: _Positions = {
            BuiltIn.GlobalInvocationId: [n * size - 1 for n, size in zip(grid, local, strict=True)],
            BuiltIn.LocalInvocationId: [size - 1 for size in local],
            BuiltIn.LocalInvocationIndex: [x * y * z - 1],
            BuiltIn.WorkgroupId: [n - 1 for n in grid],
            BuiltIn.NumWorkgroups: [*grid],
        }
        largest: dict[int, int] = {}
        stores_to = functools.cache(self._stores_to)
        for function in self._usage.functions:
            # What a variable holds is known until its block ends. If it is stored only once, in the
            # first block, that is known throughout the function.
            held: dict[int, int | None] = {}
            lasting: dict[int, int | None] = {}
            blocks = 0
            for instruction in self._module.functions[function]:
                if instruction.opcode == Op.Label:
                    blocks, held = blocks + 1, {}
                elif instruction.opcode == Op.Store and (stores := stores_to(instruction.pointer)):
                    is_set_once_at_the_start = blocks == 1 and stores == 1
                    known = lasting if is_set_once_at_the_start else held
                    known[instruction.pointer] = self._value(instruction.object, largest)
                elif (result := instruction.result) and self._is_integer(instruction):
                    value = self._evaluate(instruction, largest, positions)
                    if instruction.opcode == Op.Load and value is None:
                        value = held.get(instruction.pointer, lasting.get(instruction.pointer))
                    if value is not None and value < _LIMIT:
                        largest[result] = value
        return largest

    def _stores_to(self, variable: int) -> int:
        """Return the number of stores to a local variable, or 0 if anything else can change it."""
        source, users = self._module.define(variable), self._usage.users.get(variable, [])
        if source.opcode != Op.Variable or source.storage_class != StorageClass.Function:
            return 0
        stores = sum(user.opcode == Op.Store and user.object != variable for user in users)
        return stores if stores + sum(user.opcode == Op.Load for user in users) == len(users) else 0

    def _evaluate(
        self, instruction: Instruction, largest: dict[int, int], positions: _Positions
    ) -> int | None:
        opcode, operands = instruction.opcode, instruction.operands
        if opcode == Op.Load:
            return self._position(instruction.pointer, (), positions)
        if opcode == Op.CompositeExtract:
            vector = self._module.define(instruction.composite)
            if vector.opcode != Op.Load:
                return None
            return self._position(vector.pointer, instruction.indexes, positions)
        if opcode in _COPIES:
            (original,) = operands
            return self._value(original, largest)
        if opcode not in _GROWING and opcode not in _BY_CONSTANT:
            return None
        left, right = operands
        first, second = self._value(left, largest), self._value(right, largest)
        if first is None or second is None:
            return None
        if opcode in _GROWING:
            return _GROWING[opcode](first, second)
        return _BY_CONSTANT[opcode](first, second) if self._constants.bits(right) else None

    def _position(self, pointer: int, within: Sequence[int], positions: _Positions) -> int | None:
        path = self._pointers.trace(pointer)
        if path is None:
            return None
        components = positions.get(self._module.decoration(path.variable, Decoration.BuiltIn), [])
        axes = [*(subscript.value for subscript in path.subscripts), *within] or [0]
        return next((value for axis, value in enumerate(components) if axes == [axis]), None)

    def _value(self, target: int, largest: dict[int, int]) -> int | None:
        bits = self._constants.bits(target)
        if bits is None:
            return largest.get(target)
        return bits if bits < _LIMIT and self._is_integer(self._module.define(target)) else None

    def _is_integer(self, instruction: Instruction) -> bool:
        """Return whether the result is an integer of at least 32 bits."""
        kind = self._module.definitions.get(instruction.result_type)
        return kind is not None and kind.opcode == Op.TypeInt and kind.width >= 32
