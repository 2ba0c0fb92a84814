"""Letting probes add code to a module, and giving them a log to write to.

The log is one more storage buffer of 32-bit words, bound after all the others.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.analysis.pointers import PointerPath
from vkrun.spirv.analysis.usage import WRITE
from vkrun.spirv.builder import ModuleBuilder
from vkrun.spirv.generated_grammar import BuiltIn, Decoration, Op, StorageClass
from vkrun.spirv.interface import EntryPoint
from vkrun.spirv.module import Instruction, Module, make

SCRAP_WORD = 0  # A probe stores here what it does not want to keep, and so needs no branch.
_WATCHED = (StorageClass.StorageBuffer, StorageClass.Uniform, StorageClass.Workgroup)
_ABOUT_AN_ENTRY = Op.EntryPoint, Op.ExecutionMode, Op.ExecutionModeId
_DEVICE_SCOPE, _QUEUE_FAMILY_SCOPE, _VULKAN_MEMORY_MODEL = 1, 5, 3
_DEBUG_INFO, _DEBUG_LINE = "NonSemantic.Shader.DebugInfo.100", 103


class MemoryAccess(NamedTuple):
    """A load, a store or an atomic, in a buffer or in workgroup memory."""

    instruction: Instruction
    pointer: int
    path: PointerPath
    indices: list[int]  # A probe may replace these. The access then uses the new ones.
    writes: bool
    name: str | None
    arguments: range  # The arguments of its binding. It is empty for workgroup memory.
    is_arrayed: bool  # Whether the first index chooses among those arguments.


class Probe:
    """Adds code to a module. Each method is called at one kind of place, and may emit there."""

    def at_start(self, code: "Instrumenter") -> None:
        """Before any code is read, to declare variables and to reserve words of the log."""

    def at_instruction(self, code: "Instrumenter", instruction: Instruction) -> None:
        """In front of each instruction that the entry point can reach."""

    def at_access(self, code: "Instrumenter", access: MemoryAccess) -> None:
        """In front of each access whose variable is known."""

    def at_untraced_write(self, code: "Instrumenter") -> None:
        """In front of each write through a pointer that is chosen at run time."""


class Instrumenter(ModuleBuilder):
    """A builder that walks over one entry point's code, and calls the probes on the way."""

    def __init__(self, analysis: Analysis, entry: EntryPoint, counts: Sequence[int]) -> None:
        """`counts` has the number of arguments of each binding."""
        super().__init__(analysis.module)
        self.analysis, self.entry = analysis, entry
        self.argument_count = sum(counts)
        self.function = 0  # The one that the walk is in.
        self.source: tuple[str, int] | None = None  # The file and line that the walk is at.
        self.log_words = SCRAP_WORD + 1
        self.records: dict[Probe, list[tuple[Any, slice]]] = defaultdict(list)
        self.untraced = 0  # How many accesses no probe could look at.
        self._usage = analysis.usage(entry.function)
        self._bindings = {
            variable: (binding, range(sum(counts[:number]), sum(counts[: number + 1])))
            for number, binding in enumerate(entry.bindings)
            for variable in binding.variables
        }
        imports = self._module.find(Op.ExtInstImport)
        self._debug_sets = {each.result for each in imports if each.name == _DEBUG_INFO}
        self._declaration = next(
            each for each in self._module.find(Op.EntryPoint) if each.entry_point == entry.function
        )
        self._interface = list(self._declaration.interface)
        self._declare_log()
        self._find_position()

    def run(self, probes: Sequence[Probe]) -> Module:
        reachable = set(self._usage.functions)

        def visit(instruction: Instruction) -> Instruction:
            self._track_place(instruction)
            return self._visit(instruction, probes) if self.function in reachable else instruction

        for probe in probes:
            probe.at_start(self)
        self.rewrite_code(visit)
        return self.finish_as(self.entry.function)

    def finish_as(self, function: int) -> Module:
        """The module, in which this function is the entry point."""
        self.preamble[self.preamble.index(self._declaration)] = self._declaration.replace(
            name=self.entry.name, interface=tuple(self._interface)
        )
        for position, each in enumerate(self.preamble):
            if each.opcode in _ABOUT_AN_ENTRY and each.entry_point == self.entry.function:
                self.preamble[position] = each.replace(entry_point=function)
        return self.finish()

    def reserve(self, probe: Probe, words: int, note: object = None) -> int:
        """The first of some words of the log. The probe finds them and the note in `records`."""
        start, self.log_words = self.log_words, self.log_words + words
        self.records[probe].append((note, slice(start, self.log_words)))
        return start

    def variable(self, storage_class: int, pointee: int, *initializer: int) -> int:
        variable = super().variable(storage_class, pointee, *initializer)
        # From SPIR-V 1.4 on, an entry point lists every variable that it uses.
        if storage_class == StorageClass.Input or self._module.version >= (1, 4):
            self._interface.append(variable)
        return variable

    def log_word(self, index: int) -> int:
        """Emit a pointer to the word of the log whose number is the value `index`."""
        pointer = self.declare(Op.TypePointer, self._log_class, self.uint)
        return self.emit(Op.AccessChain, pointer, self._log, self.constant(0), index)

    def log_atomically(self, opcode: int, index: int, value: int) -> int:
        return self.emit_uint(opcode, self.log_word(index), *self._relaxed, value)

    def invocation(self) -> list[int]:
        """Emit the x, y and z of the global invocation id."""
        position = self.emit(Op.Load, self._position_type, self._position)
        unsigned = self.declare(Op.TypeVector, self.uint, 3)
        if unsigned != self._position_type:
            position = self.emit(Op.Bitcast, unsigned, position)
        return [self.emit_uint(Op.CompositeExtract, position, axis) for axis in range(3)]

    def _declare_log(self) -> None:
        words = self.declare(Op.TypeRuntimeArray, self.uint)
        block = self.declare(Op.TypeStruct, words)
        modern = self._module.version >= (1, 3)
        self._log_class = StorageClass.StorageBuffer if modern else StorageClass.Uniform
        self._log = self.variable(self._log_class, block)
        self.decorate(words, Decoration.ArrayStride, 4)
        self.decorate(block, Decoration.Block if modern else Decoration.BufferBlock)
        self.preamble.append(make(Op.MemberDecorate, block, 0, Decoration.Offset, 0))
        last_set = max((binding.set for binding in self.entry.bindings), default=0)
        self.decorate(self._log, Decoration.DescriptorSet, last_set + 1)
        self.decorate(self._log, Decoration.Binding, 0)
        model = next(self._module.find(Op.MemoryModel)).memory_model
        scope = _QUEUE_FAMILY_SCOPE if model == _VULKAN_MEMORY_MODEL else _DEVICE_SCOPE
        self._relaxed = self.constant(scope), self.constant(0)

    def _find_position(self) -> None:
        for variable in self._interface:
            if self._module.decoration(variable, Decoration.BuiltIn) == BuiltIn.GlobalInvocationId:
                self._position, self._position_type = variable, self._module.pointee(variable)
                return
        self._position_type = self.declare(Op.TypeVector, self.uint, 3)
        self._position = self.variable(StorageClass.Input, self._position_type)
        self.decorate(self._position, Decoration.BuiltIn, BuiltIn.GlobalInvocationId)

    def _track_place(self, instruction: Instruction) -> None:
        module, opcode = self._module, instruction.opcode
        if opcode == Op.Function:
            self.function, self.source = instruction.result, None
        elif opcode == Op.NoLine:
            self.source = None
        elif opcode == Op.Line:
            self.source = module.define(instruction.file, Op.String).string, instruction.line
        elif (
            opcode == Op.ExtInst
            and instruction.set in self._debug_sets
            and instruction.instruction == _DEBUG_LINE
        ):
            source, line, *_ = instruction.arguments
            file, *_ = module.define(source, Op.ExtInst).arguments
            name = module.define(file, Op.String).string
            self.source = name, self.analysis.constants.integer(line)

    def _visit(self, instruction: Instruction, probes: Sequence[Probe]) -> Instruction:
        for probe in probes:
            probe.at_instruction(self, instruction)
        if instruction.opcode == Op.ArrayLength:
            return instruction
        for pointer, use in self._usage.pointers_of(instruction):
            if self._module.storage_class(pointer) in _WATCHED:
                probed = self._visit_access(instruction, pointer, bool(use & WRITE), probes)
                instruction = instruction.replace_id(pointer, probed)
        return instruction

    def _visit_access(
        self, instruction: Instruction, pointer: int, writes: bool, probes: Sequence[Probe]
    ) -> int:
        """The pointer for the instruction to use."""
        path = self.analysis.pointers.trace(pointer)
        if path is None:
            self.untraced += 1
            for probe in probes if writes else ():
                probe.at_untraced_write(self)
            return pointer
        name, arguments, is_arrayed = self._module.name(path.variable), range(0), False
        if path.variable in self._bindings:
            binding, arguments = self._bindings[path.variable]
            descriptor, _ = self.analysis.descriptor_type(path.variable)
            name, is_arrayed = binding.name, descriptor != self._module.pointee(path.variable)
        indices = path.indices
        access = MemoryAccess(
            instruction, pointer, path, indices, writes, name, arguments, is_arrayed
        )
        for probe in probes:
            probe.at_access(self, access)
        return self.chain(pointer, path.variable, indices) if indices else pointer

    def index_at(self, access: MemoryAccess, level: int) -> int:
        """Emit one of the indices that an access now uses, as an unsigned 32-bit integer."""
        index = access.indices[level]
        return self.as_uint(index) if index == access.path.subscripts[level].id else index
