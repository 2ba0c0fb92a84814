"""The one way to add to a module."""

from collections.abc import Callable

from vkrun.spirv.analysis.pointers import PointerPath
from vkrun.spirv.generated_grammar import TYPE_OPS, Decoration, Op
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
    ]
)
_ALL_ONES = 0xFFFFFFFF


class ModuleBuilder:
    """A copy of a module, open for change. Its three sections grow separately."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._bound = module.bound
        instructions = module.instructions
        opcodes = [instruction.opcode for instruction in instructions]
        code = opcodes.index(Op.Function)
        types = next((i for i in range(code) if opcodes[i] in TYPE_OPS or opcodes[i] == Op.Line), 0)
        self.preamble = instructions[:types]  # It ends with the decorations.
        self.globals = instructions[types:code]
        self.code = instructions[code:]
        self._shared = {_identity(i): i.result for i in self.globals if i.opcode in _SHAREABLE}

    def finish(self) -> Module:
        instructions = self.preamble + self.globals + self.code
        return Module(self._module.version_word, self._bound, instructions)

    def new_id(self) -> int:
        self._bound += 1
        return self._bound - 1

    def declare(self, opcode: int, *operands: int) -> int:
        """The id of a type, or of a constant or variable, whose first operand is its type."""
        key = (opcode, *operands)
        if opcode not in _SHAREABLE or key not in self._shared:
            result = self._shared[key] = self.new_id()
            split = 0 if opcode in TYPE_OPS else 1
            self.globals.append(make(opcode, *operands[:split], result, *operands[split:]))
        return self._shared[key]

    def variable(self, storage_class: int, pointee: int, *initializer: int) -> int:
        pointer = self.declare(Op.TypePointer, storage_class, pointee)
        return self.declare(Op.Variable, pointer, storage_class, *initializer)

    @property
    def uint(self) -> int:
        return self.declare(Op.TypeInt, 32, 0)

    def constant(self, value: int) -> int:
        return self.declare(Op.Constant, self.uint, value & _ALL_ONES)

    def decorate(self, target: int, *decoration: int) -> None:
        self.preamble.append(make(Op.Decorate, target, *decoration))

    def add_extension(self, name: str) -> None:
        after = sum(each.opcode == Op.Capability for each in self.preamble)
        self.preamble.insert(after, make(Op.Extension, *encode_string(name)))

    def add_execution_mode(self, mode: int, *parameters: int) -> None:
        """Add a mode to the entry point, which must be the only one."""
        [entry] = (each for each in self.preamble if each.opcode == Op.EntryPoint)
        added = make(Op.ExecutionMode, entry.entry_point, mode, *parameters)
        self.preamble.insert(self.preamble.index(entry) + 1, added)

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
        """An index of the original module in 32 bits. One that does not fit becomes the largest."""
        kind = self._module.type_of(index, Op.TypeInt)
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


def _identity(declaration: Instruction) -> Words:
    typed = [declaration.result_type] if declaration.result_type else []
    return declaration.opcode, *typed, *declaration.operands
