"""The sanitizer's changes to a module: bounds checks, a map of what is written, a loop count.

They add no control flow. An index outside its array is replaced by 0, and reported with atomics
that do nothing when it is inside. All of it goes to one more storage buffer of 32-bit words.
"""

from collections.abc import Sequence
from typing import NamedTuple

from vkrun.base.errors import UnsupportedError
from vkrun.spirv.analysis.reflect import Reflector
from vkrun.spirv.analysis.usage import WRITE, Usage
from vkrun.spirv.builder import Editor
from vkrun.spirv.generated_grammar import BuiltIn, Decoration, Op, StorageClass
from vkrun.spirv.interface import Array, Binding, EntryPoint, Struct, Type
from vkrun.spirv.module import Instruction, Module, decode_string, encode_string, type_of
from vkrun.spirv.passes.confine import Access, Indexer

# The words of the log. Word 0 takes what is to be dropped. At ARGUMENTS, each argument has the
# word where its map starts; the map has a bit for each byte. The sites' records follow.
LOOP_ITERATIONS, ARGUMENTS = 1, 2
RECORD = ("count", "index", "length", "x", "y", "z", "descriptor")
_CHECKED = (StorageClass.StorageBuffer, StorageClass.Uniform, StorageClass.Workgroup)
_DEVICE_SCOPE, _QUEUE_FAMILY_SCOPE, _VULKAN_MEMORY_MODEL = 1, 5, 3
_DEBUG_LINE = 103
_MATRIX_LAYOUT_OPERAND = {Op.CooperativeMatrixLoadKHR: 4, Op.CooperativeMatrixStoreKHR: 3}


class Site(NamedTuple):
    """One index of one access."""

    argument: int | None  # The first of its binding; None for workgroup memory.
    name: str | None
    writes: bool
    source: tuple[str, int] | None  # File and line.


class Instrumented(NamedTuple):
    module: Module  # The log is its last binding.
    sites: list[Site]
    unmapped: set[int]  # Arguments whose writes could not all be put on the map.
    unchecked: int  # Accesses through pointers that could not be traced.


def instrument(reflector: Reflector, entry: EntryPoint, counts: Sequence[int]) -> Instrumented:
    """`counts` has the number of arguments of each binding."""
    return _Instrumenter(reflector, entry, counts).run()


class _Instrumenter:
    def __init__(self, reflector: Reflector, entry: EntryPoint, counts: Sequence[int]) -> None:
        self._reflector, self._module, self._entry = reflector, reflector.module, entry
        self._editor = Editor(reflector.module)
        self._indexer = Indexer(reflector, self._editor)
        self._bindings: dict[
            int, tuple[Binding, int, int]
        ] = {}  # With its first argument and count.
        for number, (binding, count) in enumerate(zip(entry.bindings, counts, strict=True)):
            self._bindings |= dict.fromkeys(
                binding.variables, (binding, sum(counts[:number]), count)
            )
        self._records = ARGUMENTS + sum(counts)
        self._sites: list[Site] = []
        self._unmapped: set[int] = set()
        self._unchecked = 0
        self._function = 0
        self._source: tuple[str, int] | None = None
        self._code: list[Instruction] = []
        model = next(self._module.find(Op.MemoryModel))[2]
        scope = _QUEUE_FAMILY_SCOPE if model == _VULKAN_MEMORY_MODEL else _DEVICE_SCOPE
        self._relaxed = self._editor.constant(scope), self._editor.constant(0)
        self._usage = Usage(self._module, entry.function)
        self._reachable = set(self._usage.functions)
        self._debug_lines = {
            (instruction[1], _DEBUG_LINE)
            for instruction in self._module.find(Op.ExtInstImport)
            if decode_string(instruction[2:])[0] == "NonSemantic.Shader.DebugInfo.100"
        }
        self._declare_variables()

    def run(self) -> Instrumented:
        self._editor.replace_code(self._rewrite)
        return Instrumented(self._editor.finish(), self._sites, self._unmapped, self._unchecked)

    def _declare_variables(self) -> None:
        editor, module = self._editor, self._module
        words = editor.declare(Op.TypeRuntimeArray, editor.uint)
        block = editor.declare(Op.TypeStruct, words)
        modern = module.version >= (1, 3)
        self._class = StorageClass.StorageBuffer if modern else StorageClass.Uniform
        self._log = self._variable(self._class, block)
        editor.decorate(words, Decoration.ArrayStride, 4)
        editor.decorate(block, Decoration.Block if modern else Decoration.BufferBlock)
        editor.preamble.append((Op.MemberDecorate, block, 0, Decoration.Offset, 0))
        editor.decorate(
            self._log,
            Decoration.DescriptorSet,
            max((b.set for b in self._entry.bindings), default=0) + 1,
        )
        editor.decorate(self._log, Decoration.Binding, 0)
        self._iterations = self._variable(StorageClass.Private, editor.uint, editor.constant(0))
        entries = (
            i for i in editor.preamble if i[0] == Op.EntryPoint and i[2] == self._entry.function
        )
        declaration = next(entries)
        interface = declaration[3 + decode_string(declaration[3:])[1] :]
        own = (
            v
            for v in interface
            if module.decoration(v, Decoration.BuiltIn) == BuiltIn.GlobalInvocationId
        )
        self._position = next(own, 0)
        added = [self._log, self._iterations] if module.version >= (1, 4) else []
        if self._position:
            self._position_type = module.pointee(self._position)
        else:
            self._position_type = editor.declare(Op.TypeVector, editor.uint, 3)
            self._position = self._variable(StorageClass.Input, self._position_type)
            editor.decorate(self._position, Decoration.BuiltIn, BuiltIn.GlobalInvocationId)
            added.append(self._position)
        renamed = (*declaration[:3], *encode_string(self._entry.name), *interface, *added)
        editor.preamble[editor.preamble.index(declaration)] = renamed

    def _variable(self, storage_class: int, pointee: int, *initializer: int) -> int:
        pointer = self._editor.declare(Op.TypePointer, storage_class, pointee)
        return self._editor.declare(Op.Variable, pointer, storage_class, *initializer)

    def _rewrite(self, instruction: Instruction) -> list[Instruction] | None:
        opcode, words, editor = instruction[0], list(instruction), self._editor
        self._track_place(instruction)
        if self._function not in self._reachable:
            return None
        self._code = []
        if opcode == Op.LoopMerge:
            more = self._uint(Op.IAdd, self._uint(Op.Load, self._iterations), editor.constant(1))
            self._code.append((Op.Store, self._iterations, more))
        elif opcode == Op.Return and self._function == self._entry.function:
            total = self._uint(Op.Load, self._iterations)
            self._atomic(Op.AtomicUMax, editor.constant(LOOP_ITERATIONS), total)
        elif opcode != Op.ArrayLength:
            for position, access in self._usage.pointers_of(instruction).items():
                if self._indexer.storage_class(words[position]) in _CHECKED:
                    words[position] = self._guard(
                        instruction, words[position], bool(access & WRITE)
                    )
        return [*self._code, tuple(words)]

    def _track_place(self, instruction: Instruction) -> None:
        module, opcode = self._module, instruction[0]
        if opcode == Op.Function:
            self._function, self._source = instruction[2], None
        elif opcode == Op.NoLine:
            self._source = None
        elif opcode == Op.Line:
            self._source = decode_string(module.define(instruction[1])[2:])[0], instruction[2]
        elif opcode == Op.ExtInst and instruction[3:5] in self._debug_lines:
            name = module.define(module.define(instruction[5], Op.ExtInst)[5], Op.String)
            line = self._reflector.constants.integer(instruction[6])
            self._source = decode_string(name[2:])[0], line

    def _guard(self, instruction: Instruction, pointer: int, writes: bool) -> int:
        editor, indexer = self._editor, self._indexer
        access = indexer.trace(pointer)
        if access is None:
            self._unchecked += 1
            if writes:
                self._unmapped |= set(range(self._records - ARGUMENTS))
            return pointer
        binding, first, count = self._bindings.get(access.variable, (None, None, 1))
        name = binding.name if binding else self._module.name(access.variable)
        arrayed = bool(binding) and self._reflector.descriptor_type(access.variable)[
            0
        ] != self._module.pointee(access.variable)
        indices, descriptor = access.indices, editor.constant(0)
        for level, step in enumerate(access.steps):
            is_matrix = instruction[0] in _MATRIX_LAYOUT_OPERAND and level == len(indices) - 1
            if not indexer.is_safe(step) or is_matrix:
                if arrayed and not level:
                    length = editor.constant(count)
                elif step.length is None:
                    length = indexer.runtime_length(self._code, access, indices[:level])
                else:
                    length = editor.constant(step.length)
                index = indexer.as_uint(self._code, step.id)
                reach = self._matrix_reach(instruction, pointer) if is_matrix else None
                site = Site(first, name, writes, self._source)
                indices[level] = self._check(site, index, length, descriptor, reach)
            if arrayed and not level:
                descriptor = (
                    indexer.as_uint(self._code, step.id) if indexer.is_safe(step) else indices[0]
                )
        if writes and first is not None:
            argument = self._uint(Op.IAdd, editor.constant(ARGUMENTS + first), descriptor)
            try:
                self._map(instruction, pointer, access, indices, arrayed, argument)
            except UnsupportedError:
                self._unmapped |= set(range(first, first + count))
        return indexer.chain(self._code, pointer, access.variable, indices) if indices else pointer

    def _check(
        self, site: Site, index: int, length: int, descriptor: int, reach: int | None
    ) -> int:
        """A safe index. The first invocation to fail here fills the site's record."""
        editor, constant = self._editor, self._editor.constant
        record = self._records + len(RECORD) * len(self._sites)
        self._sites.append(site)
        reported = index
        inside = editor.emit(self._code, Op.ULessThan, editor.boolean, index, length)
        if reach is not None:
            reported = self._uint(Op.Select, inside, self._uint(Op.IAdd, index, reach), index)
            inside = editor.emit(self._code, Op.ULessThan, editor.boolean, reported, length)
        failures = self._uint(Op.Select, inside, constant(0), constant(1))
        earlier = self._atomic(Op.AtomicIAdd, constant(record), failures)
        late = editor.emit(self._code, Op.INotEqual, editor.boolean, earlier, constant(0))
        silent = editor.emit(self._code, Op.LogicalOr, editor.boolean, inside, late)
        position = editor.emit(self._code, Op.Load, self._position_type, self._position)
        vector = editor.declare(Op.TypeVector, editor.uint, 3)
        if vector != self._position_type:
            position = editor.emit(self._code, Op.Bitcast, vector, position)
        axes = (self._uint(Op.CompositeExtract, position, axis) for axis in range(3))
        for offset, value in enumerate([reported, length, *axes, descriptor], 1):
            word = self._uint(Op.Select, silent, constant(0), constant(record + offset))
            self._code.append((Op.Store, self._word(word), value))
        return self._uint(Op.Select, inside, index, constant(0))

    def _map(
        self,
        instruction: Instruction,
        pointer: int,
        access: Access,
        indices: list[int],
        arrayed: bool,
        argument: int,
    ) -> None:
        """Set the bit of the first byte of each scalar that is written."""
        constant = self._editor.constant
        layout: Type = self._reflector.block_layout(access.variable).type
        offset = constant(0)
        for step, index in list(zip(access.steps, indices, strict=True))[arrayed:]:
            if isinstance(layout, Struct):
                member = layout.members[self._reflector.constants.integer(step.id)]
                layout, distance = member.type, constant(member.offset)
            elif isinstance(layout, Array):
                index = self._indexer.as_uint(self._code, index) if index == step.id else index
                distance = self._uint(Op.IMul, index, constant(layout.stride))
                layout = layout.element
            offset = self._uint(Op.IAdd, offset, distance)
        start = self._uint(Op.Load, self._word(argument))
        for base, distances in self._written_parts(instruction, layout, offset):
            for distance in distances:
                byte = self._uint(Op.IAdd, base, constant(distance))
                word = self._uint(
                    Op.IAdd, start, self._uint(Op.ShiftRightLogical, byte, constant(5))
                )
                bit = self._uint(
                    Op.ShiftLeftLogical, constant(1), self._uint(Op.BitwiseAnd, byte, constant(31))
                )
                self._atomic(Op.AtomicOr, word, bit)

    def _written_parts(
        self, instruction: Instruction, layout: Type, offset: int
    ) -> list[tuple[int, list[int]]]:
        if instruction[0] != Op.CooperativeMatrixStoreKHR:
            if layout.size > 4096:
                raise UnsupportedError("too large a store to map")
            return [(offset, [start for start, _ in scalar_places(layout, layout.size)])]
        rows, row_bytes, stride = self._matrix_rows(instruction)
        constant = self._editor.constant
        step = min(size for _, size in scalar_places(layout, layout.size))
        starts = (self._uint(Op.IMul, stride, constant(row * layout.size)) for row in range(rows))
        return [
            (self._uint(Op.IAdd, offset, start), [*range(0, row_bytes, step)]) for start in starts
        ]

    def _matrix_rows(self, instruction: Instruction) -> tuple[int, int, int]:
        """A cooperative matrix in memory: its runs, their bytes, and the id of their stride."""
        constants, position = self._reflector.constants, _MATRIX_LAYOUT_OPERAND[instruction[0]]
        loads = instruction[0] == Op.CooperativeMatrixLoadKHR
        kind = instruction[1] if loads else type_of(self._module.define(instruction[2]))
        matrix = self._module.define(kind, Op.TypeCooperativeMatrixKHR)
        shape = constants.integer(matrix[4]), constants.integer(matrix[5])
        runs, length = shape[::-1] if constants.integer(instruction[position]) else shape
        given = instruction[position + 1 :]
        stride = self._indexer.as_uint(self._code, given[0]) if given else self._editor.constant(0)
        return runs, length * self._reflector.types.scalar(matrix[2]).size, stride

    def _matrix_reach(self, instruction: Instruction, pointer: int) -> int:
        """How many array elements the last one of a matrix lies behind its first."""
        runs, run_bytes, stride = self._matrix_rows(instruction)
        element = self._reflector.types.layout(self._module.pointee(pointer)).type.size
        last_run = self._uint(Op.IMul, stride, self._editor.constant(runs - 1))
        return self._uint(Op.IAdd, last_run, self._editor.constant((run_bytes - 1) // element))

    def _uint(self, opcode: int, *operands: int) -> int:
        return self._editor.emit(self._code, opcode, self._editor.uint, *operands)

    def _word(self, index: int) -> int:
        editor = self._editor
        pointer = editor.declare(Op.TypePointer, self._class, editor.uint)
        return editor.emit(
            self._code, Op.AccessChain, pointer, self._log, editor.constant(0), index
        )

    def _atomic(self, opcode: int, index: int, value: int) -> int:
        return self._uint(opcode, self._word(index), *self._relaxed, value)


def scalar_places(layout: Type, size: int, offset: int = 0) -> list[tuple[int, int]]:
    """The offset and size of each scalar, in a buffer of `size` bytes."""
    if isinstance(layout, Struct):
        return [p for m in layout.members for p in scalar_places(m.type, size, offset + m.offset)]
    if isinstance(layout, Array):
        stop = offset + layout.length * layout.stride if layout.length else size
        return [
            p
            for at in range(offset, stop, layout.stride)
            for p in scalar_places(layout.element, size, at)
        ]
    return [(offset, layout.size)]
