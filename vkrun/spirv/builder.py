"""Editing a module: adding declarations to its sections, and emitting code."""

import itertools
from collections.abc import Callable

from vkrun.spirv.analysis.pointers import PointerPath
from vkrun.spirv.generated_grammar import ANNOTATION_OPS, TYPE_OPS, Decoration, Op
from vkrun.spirv.module import Instruction, Module, Words, encode_string, make

# Declaring one of these again gives the id that it has already.
_SHAREABLE = frozenset(
    [
        Op.TypeBool,
        Op.TypeInt,
        Op.TypeFloat,
        Op.TypeVector,
        Op.TypeImage,
        Op.TypePointer,
        Op.TypeFunction,
        Op.Constant,
        Op.ConstantTrue,
        Op.ConstantFalse,
    ]
)
_SOURCE_OPS = Op.String, Op.Source, Op.SourceContinued, Op.SourceExtension
_ALL_ONES = 0xFFFFFFFF


class ModuleBuilder:
    """An editable copy of a module, in the sections of SPIR-V's logical layout.

    Each section is a list of instructions, and `finish` joins them in the order that SPIR-V
    demands. So a pass appends to the right section, and never looks for a position.
    """

    def __init__(self, module: Module) -> None:
        self.module = module  # The original, which does not change.
        self.version_word = module.version_word
        self._bound = module.bound
        self.capabilities: list[Instruction] = []
        self.extensions: list[Instruction] = []
        self.imports: list[Instruction] = []  # Of extended instruction sets.
        self.memory_model: list[Instruction] = []
        self.entry_points: list[Instruction] = []
        self.execution_modes: list[Instruction] = []
        self.sources: list[Instruction] = []  # Strings, and what is said of the source text.
        self.names: list[Instruction] = []
        self.processes: list[Instruction] = []  # Which tools have processed the module.
        self.annotations: list[Instruction] = []  # Decorations.
        self.globals: list[Instruction] = []  # Types, constants and global variables.
        self.code: list[Instruction] = []  # Functions.
        self._split(module.instructions)
        self._shared = {_identity(i): i.result for i in self.globals if i.opcode in _SHAREABLE}

    def _split(self, instructions: list[Instruction]) -> None:
        """Deal the instructions out to the sections."""
        sections = {
            Op.Capability: self.capabilities,
            Op.Extension: self.extensions,
            Op.ExtInstImport: self.imports,
            Op.MemoryModel: self.memory_model,
            Op.EntryPoint: self.entry_points,
            **dict.fromkeys([Op.ExecutionMode, Op.ExecutionModeId], self.execution_modes),
            **dict.fromkeys(_SOURCE_OPS, self.sources),
            **dict.fromkeys([Op.Name, Op.MemberName], self.names),
            Op.ModuleProcessed: self.processes,
            **dict.fromkeys(ANNOTATION_OPS, self.annotations),
        }
        for position, each in enumerate(instructions):
            if each.opcode == Op.Function:
                self.code = instructions[position:]
                return
            sections.get(each.opcode, self.globals).append(each)

    def finish(self) -> Module:
        """Return the edited module."""
        header = self.capabilities, self.extensions, self.imports, self.memory_model
        debug = self.sources, self.names, self.processes
        sections = *header, self.entry_points, self.execution_modes, *debug, self.annotations
        instructions = itertools.chain(*sections, self.globals, self.code)
        return Module(self.version_word, self._bound, instructions)

    def new_id(self) -> int:
        self._bound += 1
        return self._bound - 1

    def declare(self, opcode: int, *operands: int) -> int:
        """Return the id of a type, or of a constant or variable, whose type comes first."""
        key = (opcode, *operands)
        if opcode not in _SHAREABLE or key not in self._shared:
            result = self._shared[key] = self.new_id()
            split = 0 if opcode in TYPE_OPS else 1
            self.globals.append(make(opcode, *operands[:split], result, *operands[split:]))
        return self._shared[key]

    def variable(self, storage_class: int, pointee: int, *initializer: int) -> int:
        pointer = self.declare(Op.TypePointer, storage_class, pointee)
        return self.declare(Op.Variable, pointer, storage_class, *initializer)

    def retype_variable(self, variable: Instruction, pointee: int) -> None:
        """Give a global variable another type, which may have been declared after it."""
        pointer = self.declare(Op.TypePointer, variable.storage_class, pointee)
        self.globals.remove(variable)
        self.globals.append(variable.replace(result_type=pointer))

    @property
    def uint(self) -> int:
        return self.declare(Op.TypeInt, 32, 0)

    def constant(self, value: int) -> int:
        return self.declare(Op.Constant, self.uint, value & _ALL_ONES)

    def decorate(self, target: int, *decoration: int) -> None:
        self.annotations.append(make(Op.Decorate, target, *decoration))

    def decorate_member(self, structure: int, member: int, *decoration: int) -> None:
        self.annotations.append(make(Op.MemberDecorate, structure, member, *decoration))

    def add_name(self, target: int, name: str) -> None:
        self.names.append(make(Op.Name, target, *encode_string(name)))

    def add_string(self, text: str) -> int:
        """Declare a string, and return its id."""
        self.sources.append(make(Op.String, result := self.new_id(), *encode_string(text)))
        return result

    def require(self, capability: int) -> None:
        """Declare a capability, unless the module has it already."""
        _add_once(self.capabilities, make(Op.Capability, capability))

    def allow_subgroups(self) -> None:
        """Raise the module's version to 1.3, the first that has operations on subgroups."""
        self.version_word = max(self.version_word, 0x10300)

    def remove_capability(self, capability: int) -> None:
        self.capabilities = [each for each in self.capabilities if each.capability != capability]

    def add_extension(self, name: str) -> None:
        """Declare an extension, unless the module has it already."""
        _add_once(self.extensions, make(Op.Extension, *encode_string(name)))

    def add_import(self, name: str) -> int:
        """Import an extended instruction set, and return its id."""
        self.imports.append(make(Op.ExtInstImport, result := self.new_id(), *encode_string(name)))
        return result

    def set_models(self, **operands: int) -> None:
        """Change the `addressing_model` or the `memory_model`."""
        self.memory_model = [each.replace(**operands) for each in self.memory_model]

    def add_execution_mode(self, mode: int, *parameters: int) -> None:
        """Add a mode to the entry point, which must be the only one."""
        [entry] = self.entry_points
        self.execution_modes.append(make(Op.ExecutionMode, entry.entry_point, mode, *parameters))

    def keep_entry_point(self, function: int) -> None:
        """Remove the entry points of all other functions, with their execution modes."""
        self.entry_points = [x for x in self.entry_points if x.entry_point == function]
        self.execution_modes = [x for x in self.execution_modes if x.entry_point == function]

    def share_entry_points(self, old: int, new: int) -> None:
        """List a new variable in each entry point that lists an old one, as SPIR-V 1.4 demands."""
        self.entry_points = [
            each.replace(interface=(*each.interface, new)) if old in each.interface else each
            for each in self.entry_points
        ]

    def rewrite_code(self, rewrite: Callable[[Instruction], Instruction]) -> None:
        """Replace each instruction. What `rewrite` emits meanwhile goes in front of it."""
        old, self.code = self.code, []
        for instruction in old:
            self.code.append(rewrite(instruction))

    def add(self, opcode: int, *operands: int) -> None:
        """Emit an instruction that has no result."""
        self.code.append(make(opcode, *operands))

    def emit(self, opcode: int, result_type: int, *operands: int) -> int:
        """Emit an instruction, and give its result."""
        result = self.new_id()
        self.add(opcode, result_type, result, *operands)
        return result

    def emit_uint(self, opcode: int, *operands: int) -> int:
        return self.emit(opcode, self.uint, *operands)

    def emit_bool(self, opcode: int, *operands: int) -> int:
        return self.emit(opcode, self.declare(Op.TypeBool), *operands)

    def as_uint(self, index: int) -> int:
        """Emit an index of the original module in 32 bits. One too large becomes the largest."""
        kind = self.module.type_of(index, Op.TypeInt)
        if kind.width < 32:
            return self.emit_uint(Op.SConvert, index)
        if kind.width == 32:
            return self.emit_uint(Op.Bitcast, index) if kind.signedness else index
        largest = self.declare(Op.Constant, kind.result, _ALL_ONES, 0)
        fits = self.emit_bool(Op.ULessThan, index, largest)
        narrow = self.emit_uint(Op.UConvert, index)
        return self.emit_uint(Op.Select, fits, narrow, self.constant(_ALL_ONES))

    def chain(self, type_: int, path: PointerPath, indices: list[int], root: int = 0) -> int:
        """Emit a pointer that takes the place of a path, with other indices or another root."""
        pointer = self.emit(Op.AccessChain, type_, root or path.variable, *indices)
        return self.as_uniform_as(path, pointer)

    def as_uniform_as(self, path: PointerPath, value: int) -> int:
        """Return the value, which is marked NonUniform if the path that it comes from is.

        Without the mark, a GPU may use one lane's descriptor for the whole subgroup.
        """
        if path.is_non_uniform:
            self.decorate(value, Decoration.NonUniform)
        return value


def _add_once(section: list[Instruction], instruction: Instruction) -> None:
    if instruction not in section:
        section.append(instruction)


def _identity(declaration: Instruction) -> Words:
    typed = [declaration.result_type] if declaration.result_type else []
    return declaration.opcode, *typed, *declaration.operands
