"""A module opened for change."""

from collections.abc import Callable, Iterable

from vkrun.spirv.generated_grammar import TYPE_OPS, Op
from vkrun.spirv.module import Instruction, Module, result_of, type_of

_SHAREABLE = frozenset([Op.TypeBool, Op.TypeInt, Op.TypeVector, Op.TypePointer, Op.Constant])


class Editor:
    """Holds the three parts that grow separately: decorations go at the end of `preamble`."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self._bound = module.bound
        instructions = module.instructions
        opcodes = [instruction[0] for instruction in instructions]
        code = opcodes.index(Op.Function)
        types = next((i for i in range(code) if opcodes[i] in TYPE_OPS or opcodes[i] == Op.Line), 0)
        self.preamble = instructions[:types]
        self.globals = instructions[types:code]
        self.code = instructions[code:]
        self._shared = {
            _without_result(i): result_of(i) for i in self.globals if i[0] in _SHAREABLE
        }

    def finish(self) -> Module:
        return Module(
            self.module.version_word, self._bound, self.preamble + self.globals + self.code
        )

    def new_id(self) -> int:
        self._bound += 1
        return self._bound - 1

    def declare(self, opcode: int, *operands: int) -> int:
        """The id of a type, or of a constant (whose first operand is its type), added if new."""
        key = (opcode, *operands)
        if opcode not in _SHAREABLE or key not in self._shared:
            result = self._shared[key] = self.new_id()
            split = 0 if opcode in TYPE_OPS else 1
            self.globals.append((opcode, *operands[:split], result, *operands[split:]))
        return self._shared[key]

    @property
    def uint(self) -> int:
        return self.declare(Op.TypeInt, 32, 0)

    @property
    def boolean(self) -> int:
        return self.declare(Op.TypeBool)

    def constant(self, value: int) -> int:
        return self.declare(Op.Constant, self.uint, value & 0xFFFFFFFF)

    def decorate(self, target: int, *decoration: int) -> None:
        self.preamble.append((Op.Decorate, target, *decoration))

    def emit(self, code: list[Instruction], opcode: int, result_type: int, *operands: int) -> int:
        """Append an instruction that has a result to `code`, and return that result."""
        result = self.new_id()
        code.append((opcode, result_type, result, *operands))
        return result

    def replace_code(self, replace: Callable[[Instruction], Iterable[Instruction] | None]) -> None:
        """Put `replace(instruction)` in the place of each instruction for which it is not None."""
        self.code = [new for old in self.code for new in replace(old) or [old]]


def _without_result(instruction: Instruction) -> Instruction:
    position = 2 if type_of(instruction) else 1
    return instruction[:position] + instruction[position + 1 :]
