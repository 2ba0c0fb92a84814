"""The builder with which an instrument adds code to a kernel, and gives it a log to write to.

The log is one more storage buffer of 32-bit words, bound after all the others.
"""

import contextlib
from collections.abc import Callable, Iterator

from vkrun.spirv.builder import ModuleBuilder
from vkrun.spirv.generated_grammar import (
    BuiltIn,
    Capability,
    Decoration,
    FunctionControl,
    LoopControl,
    MemoryModel,
    MemorySemantics,
    Op,
    Scope,
    SelectionControl,
    StorageClass,
)
from vkrun.spirv.kernel import KernelModule
from vkrun.spirv.module import Instruction, Module
from vkrun.spirv.words import Truth, Word, as_word

SCRATCH_WORD = 0  # Code stores here what it does not want to keep, and so needs no branch.
_VECTORS = BuiltIn.GlobalInvocationId, BuiltIn.WorkgroupId, BuiltIn.NumWorkgroups


class Instrumenter(ModuleBuilder):
    """Edits a copy of a kernel that has a log. It can read built-ins, branch, and split values."""

    def __init__(self, kernel: KernelModule) -> None:
        super().__init__(kernel.analysis.module)
        self.analysis, self.entry = kernel.analysis, kernel.entry
        self._entry_function = function = kernel.entry.function
        self._declaration = next(
            each for each in self.module.find(Op.EntryPoint) if each.entry_point == function
        )
        self._interface = list(self._declaration.interface)
        self._built_ins = {
            self.module.decoration(each, Decoration.BuiltIn): (each, self.module.pointee(each))
            for each in self._interface
        }
        self._new_functions: list[Instruction] = []
        self._declare_log()
        model = next(self.module.find(Op.MemoryModel)).memory_model
        scope = Scope.QueueFamily if model == MemoryModel.Vulkan else Scope.Device
        self.log_scope = self.constant(scope)  # The id of the scope in which the log is shared.

    def finish(self) -> Module:
        """Return the module, whose entry point has the latest function and the new variables."""
        self.entry_points[self.entry_points.index(self._declaration)] = self._declaration.replace(
            name=self.entry.name, interface=tuple(self._interface)
        )
        for section in self.entry_points, self.execution_modes:
            for position, each in enumerate(section):
                if each.entry_point == self.entry.function:
                    section[position] = each.replace(entry_point=self._entry_function)
        self.code += self._new_functions
        return super().finish()

    @contextlib.contextmanager
    def new_entry_function(self) -> Iterator[None]:
        """Emit a function that becomes the entry point. The `with` block emits its body."""
        with self.new_function() as self._entry_function:
            yield

    @contextlib.contextmanager
    def new_function(self) -> Iterator[int]:
        """Add a function with no parameters, and yield its id. The `with` block emits its body."""
        old, outer, self.code = self.module.define(self.entry.function), self.code, []
        function = self.emit(Op.Function, old.result_type, FunctionControl.None_, old.function_type)
        self.add(Op.Label, self.new_id())
        yield function
        self.add(Op.Return)
        self.add(Op.FunctionEnd)
        self._new_functions += self.code
        self.code = outer

    def call(self, function: int) -> None:
        """Emit a call of the original entry point, or of a `new_function`."""
        self.emit(Op.FunctionCall, self.module.define(self.entry.function).result_type, function)

    def variable(self, storage_class: int, pointee: int, *initializer: int) -> int:
        variable = super().variable(storage_class, pointee, *initializer)
        # From SPIR-V 1.4 on, an entry point lists every variable that it uses.
        if storage_class == StorageClass.Input or self.module.version >= (1, 4):
            self._interface.append(variable)
        return variable

    def word(self, value: Word | int) -> Word:
        return as_word(self, value)

    def log_word(self, index: Word | int) -> int:
        """Emit a pointer to a word of the log."""
        pointer = self.declare(Op.TypePointer, self._log_class, self.uint)
        return self.emit(Op.AccessChain, pointer, self._log, self.constant(0), self.word(index).id)

    def read_log(self, index: Word | int) -> Word:
        return Word(self, self.emit_uint(Op.Load, self.log_word(index)))

    def write_log(self, index: Word | int, value: Word | int) -> None:
        self.add(Op.Store, self.log_word(index), self.word(value).id)

    def log_atomically(self, opcode: int, index: Word | int, *value: Word | int) -> Word:
        """Emit a relaxed atomic on a word of the log, and return the word's previous value."""
        operands = self.log_scope, *(self.word(x).id for x in (MemorySemantics.Relaxed, *value))
        return Word(self, self.emit_uint(opcode, self.log_word(index), *operands))

    def built_in(self, kind: int) -> list[Word]:
        """Emit the components of a built-in."""
        unsigned = self.declare(Op.TypeVector, self.uint, 3) if kind in _VECTORS else self.uint
        if kind not in self._built_ins:
            self._built_ins[kind] = self.variable(StorageClass.Input, unsigned), unsigned
            self.decorate(self._built_ins[kind][0], Decoration.BuiltIn, kind)
        variable, declared = self._built_ins[kind]
        value = self.emit(Op.Load, declared, variable)
        value = value if declared == unsigned else self.emit(Op.Bitcast, unsigned, value)
        return self.parts(value, 3) if kind in _VECTORS else [Word(self, value)]

    @contextlib.contextmanager
    def only_if(self, condition: Truth) -> Iterator[None]:
        """Make the code that the `with` block emits conditional.

        This splits the current block, which would break a phi that names it. So it is only for
        the functions that an instrument adds.
        """
        if condition.known:
            yield
            return
        body, end = self.new_id(), self.new_id()
        self.add(Op.SelectionMerge, end, SelectionControl.None_)
        self.add(Op.BranchConditional, condition.id, body, end)
        self.add(Op.Label, body)
        yield
        self.add(Op.Branch, end)
        self.add(Op.Label, end)

    @contextlib.contextmanager
    def repeated_while(self, test: Callable[[], Truth]) -> Iterator[None]:
        """Make a loop of the code that the `with` block emits. It splits a block, as `only_if`."""
        header, body, onward, end = (self.new_id() for _ in range(4))
        self.add(Op.Branch, header)
        self.add(Op.Label, header)
        condition = test()
        self.add(Op.LoopMerge, end, onward, LoopControl.DontUnroll)
        self.add(Op.BranchConditional, condition.id, body, end)
        self.add(Op.Label, body)
        yield
        self.add(Op.Branch, onward)
        self.add(Op.Label, onward)
        self.add(Op.Branch, header)
        self.add(Op.Label, end)

    def in_first_lane(self, word: Word) -> Word:
        """Emit the value that a word has in the first active lane of the subgroup."""
        self.allow_subgroups()
        self.require(Capability.GroupNonUniformBallot)
        scope = self.constant(Scope.Subgroup)
        return Word(self, self.emit_uint(Op.GroupNonUniformBroadcastFirst, scope, word.id))

    def words_of(self, value: int, kind: Instruction) -> Iterator[Word]:
        """Emit the bits of a value of this type. A narrow number is first widened to 32 bits."""
        module = self.module
        if kind.opcode == Op.TypeStruct:
            parts = list(kind.member_types)
        elif kind.opcode == Op.TypeArray:
            parts = [kind.element_type] * self.analysis.constants.integer(kind.length)
        elif kind.opcode == Op.TypeMatrix:
            parts = [kind.column_type] * kind.column_count
        elif kind.opcode == Op.TypeCooperativeMatrixKHR:
            parts = [kind.component_type]  # Only the first is sure to exist.
        else:
            yield from self._words_of_numbers(value, kind)
            return
        for position, part in enumerate(parts):
            inner = self.emit(Op.CompositeExtract, part, value, position)
            yield from self.words_of(inner, module.define(part))

    def _words_of_numbers(self, value: int, kind: Instruction) -> Iterator[Word]:
        lanes = kind.component_count if kind.opcode == Op.TypeVector else 0
        element = kind.component_type if lanes else kind.result
        scalar = self.analysis.layouts.scalar(element)
        if scalar.size < 4:  # A module may be allowed only to load and to convert such numbers.
            conversion = {"i": Op.SConvert, "u": Op.UConvert}.get(scalar.name[0], Op.FConvert)
            element = self.declare(Op.TypeFloat, 32) if conversion == Op.FConvert else self.uint
            wide = self.declare(Op.TypeVector, element, lanes) if lanes else element
            value = self.emit(conversion, wide, value)
        for position in range(lanes or 1):
            lane = self.emit(Op.CompositeExtract, element, value, position) if lanes else value
            if scalar.name == "bool":
                yield Truth(self, lane).choose(1, 0)
            elif scalar.size == 8:
                pair = self.declare(Op.TypeVector, self.uint, 2)
                yield from self.parts(self.emit(Op.Bitcast, pair, lane), 2)
            else:
                yield Word(self, lane if element == self.uint else self.emit_uint(Op.Bitcast, lane))

    def parts(self, vector: int, count: int) -> list[Word]:
        """Emit the components of a vector of words."""
        return [Word(self, self.emit_uint(Op.CompositeExtract, vector, n)) for n in range(count)]

    def _declare_log(self) -> None:
        words = self.declare(Op.TypeRuntimeArray, self.uint)
        block = self.declare(Op.TypeStruct, words)
        modern = self.module.version >= (1, 3)
        self._log_class = StorageClass.StorageBuffer if modern else StorageClass.Uniform
        self._log = self.variable(self._log_class, block)
        self.decorate(words, Decoration.ArrayStride, 4)
        self.decorate(block, Decoration.Block if modern else Decoration.BufferBlock)
        self.decorate_member(block, 0, Decoration.Offset, 0)
        last_set = max((binding.set for binding in self.entry.bindings), default=0)
        self.decorate(self._log, Decoration.DescriptorSet, last_set + 1)
        self.decorate(self._log, Decoration.Binding, 0)
