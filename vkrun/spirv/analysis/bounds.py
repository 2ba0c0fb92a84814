"""Proving from the grid alone that a kernel stays inside its buffers.

Each integer gets the largest value that it can take, if it is built from constants and the
invocation's position, and lies between 0 and 2^31 at every step. So signs and wrapping never
matter. Branches, loops and loaded data prove nothing.
"""

import functools
import operator
from collections.abc import Callable, Sequence

from vkrun.base.errors import InputError
from vkrun.spirv.analysis.reflect import Reflector
from vkrun.spirv.analysis.usage import ESCAPES, Usage
from vkrun.spirv.builder import Editor
from vkrun.spirv.generated_grammar import BuiltIn, Decoration, Op, StorageClass
from vkrun.spirv.interface import EntryPoint
from vkrun.spirv.module import Instruction, result_of, type_of
from vkrun.spirv.passes.confine import Access, Indexer

_LIMIT = 1 << 31
_MAX_GRIDS = 64
_COPIES = Op.CopyObject, Op.Bitcast, Op.UConvert, Op.SConvert
# From the largest values of both operands.
_GROWING: dict[int, Callable[[int, int], int]] = {
    Op.IAdd: operator.add,
    Op.IMul: operator.mul,
    Op.BitwiseAnd: min,
    Op.ShiftLeftLogical: lambda a, b: a << b if b < 32 else _LIMIT,
}
# From the largest value of the first, and a second that is a constant above 0.
_BY_CONSTANT: dict[int, Callable[[int, int], int]] = {
    **dict.fromkeys([Op.UDiv, Op.SDiv], operator.floordiv),
    **dict.fromkeys([Op.UMod, Op.SMod, Op.SRem], lambda a, b: min(a, b - 1)),
    **dict.fromkeys(
        [Op.ShiftRightLogical, Op.ShiftRightArithmetic], lambda a, b: a >> b if b < 32 else _LIMIT
    ),
}
_Positions = dict[int | None, list[int]]  # By built-in, the largest value of each component.


class Bounds:
    def __init__(self, reflector: Reflector, entry: EntryPoint) -> None:
        self._module, self._constants, self._entry = reflector.module, reflector.constants, entry
        self._usage = Usage(reflector.module, entry.function)
        self._indexer = Indexer(reflector, Editor(reflector.module))
        # A matrix is loaded through a pointer to its first element only.
        is_traceable = not any(self._module.find(Op.TypeCooperativeMatrixKHR)) and all(
            binding.array_size == len(binding.variables) == 1
            and not self._usage.access(binding.variables[0]) & ESCAPES
            for binding in entry.bindings
        )
        # A launch that is recorded or validated asks again each time.
        self._lengths_by_grid: dict[tuple[int, ...], dict[int, int] | None] = {}
        try:  # What fails for one workgroup fails for more.
            self._has_a_chance = is_traceable and self._lengths((1, 1, 1)) is not None
        except InputError:  # Such as a local array whose length only the driver can work out.
            self._has_a_chance = False

    def hold(self, grid: tuple[int, ...], sizes: Sequence[int]) -> bool:
        """Whether no access can leave its array. `sizes` has the bytes of each binding."""
        if not (self._has_a_chance and all(grid)):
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

    def _lengths(self, grid: Sequence[int]) -> dict[int, int] | None:
        """How many elements of each variable's runtime array may be reached."""
        largest, lengths = self._largest_values(grid), dict[int, int]()
        for instruction in self._usage.instructions():
            for position in self._usage.pointers_of(instruction):
                access = self._indexer.trace(instruction[position])
                if access is None:
                    return None
                for level, step in enumerate(access.steps):
                    index = self._value(step.id, largest)
                    if index is None or (step.length is not None and index >= step.length):
                        return None
                    if step.length is None:
                        if not self._is_sized_by_argument(access, level):
                            return None
                        lengths[access.variable] = max(lengths.get(access.variable, 0), index + 1)
        return lengths

    def _is_sized_by_argument(self, access: Access, level: int) -> bool:
        return self._indexer.is_last_member(access, level) and any(
            binding.stride and binding.variables == (access.variable,)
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
            # What a variable holds is known until its block ends. One that only the first block
            # sets keeps it.
            held: dict[int, int | None] = {}
            lasting: dict[int, int | None] = {}
            blocks = 0
            for instruction in self._module.functions[function]:
                if instruction[0] == Op.Label:
                    blocks, held = blocks + 1, {}
                elif instruction[0] == Op.Store and (stores := stores_to(instruction[1])):
                    is_set_once_at_the_start = blocks == 1 and stores == 1
                    known = lasting if is_set_once_at_the_start else held
                    known[instruction[1]] = self._value(instruction[2], largest)
                elif (result := result_of(instruction)) and self._is_integer(instruction):
                    value = self._evaluate(instruction, largest, positions)
                    if instruction[0] == Op.Load and value is None:
                        value = held.get(instruction[3], lasting.get(instruction[3]))
                    if value is not None and value < _LIMIT:
                        largest[result] = value
        return largest

    def _stores_to(self, variable: int) -> int:
        """How many there are, if it is a local variable that nothing else can change; else 0."""
        source, users = self._module.define(variable), self._usage.users[variable]
        if source[0] != Op.Variable or source[3] != StorageClass.Function:
            return 0
        stores = sum(user[0] == Op.Store and user[2] != variable for user in users)
        return stores if stores + sum(user[0] == Op.Load for user in users) == len(users) else 0

    def _evaluate(
        self, instruction: Instruction, largest: dict[int, int], positions: _Positions
    ) -> int | None:
        opcode, operands = instruction[0], instruction[3:]
        if opcode == Op.Load:
            return self._position(operands[0], (), positions)
        if opcode == Op.CompositeExtract:
            vector = self._module.define(operands[0])
            is_loaded = vector[0] == Op.Load
            return self._position(vector[3], operands[1:], positions) if is_loaded else None
        if opcode in _COPIES:
            return self._value(operands[0], largest)
        if opcode not in _GROWING and opcode not in _BY_CONSTANT:
            return None
        first, second = (self._value(operand, largest) for operand in operands)
        if first is None or second is None:
            return None
        if opcode in _GROWING:
            return _GROWING[opcode](first, second)
        return _BY_CONSTANT[opcode](first, second) if self._constants.bits(operands[1]) else None

    def _position(self, pointer: int, within: Sequence[int], positions: _Positions) -> int | None:
        access = self._indexer.trace(pointer)
        if access is None:
            return None
        components = positions.get(self._module.decoration(access.variable, Decoration.BuiltIn), [])
        path = [*map(self._constants.bits, access.indices), *within] or [0]
        return next((value for axis, value in enumerate(components) if path == [axis]), None)

    def _value(self, target: int, largest: dict[int, int]) -> int | None:
        bits = self._constants.bits(target)
        if bits is None:
            return largest.get(target)
        return bits if bits < _LIMIT and self._is_integer(self._module.define(target)) else None

    def _is_integer(self, instruction: Instruction) -> bool:
        """Of at least 32 bits."""
        kind = self._module.definitions.get(type_of(instruction))
        return kind is not None and kind[0] == Op.TypeInt and kind[2] >= 32
