"""The one way in which facts pass through MLIR's serialiser, which has no form for them.

MLIR writes no source lines, and its SPIR-V dialect has no instruction to print. But it keeps every
store, and every Location decoration, which a compute shader has no other use for. So a kernel has a
table of marks, and stores a mark's number to a decorated variable at the place where it applies.
`resolve` turns those stores into the real instructions, and leaves no trace of them.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from vkrun.spirv.analysis.accesses import DIMENSION, MASKED
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.builder import ModuleBuilder
from vkrun.spirv.generated_grammar import Decoration, Op
from vkrun.spirv.messages import OWN_SET
from vkrun.spirv.module import Instruction, make

# The meanings of a Location: on a variable that takes the number of a mark, on one that takes an
# argument of the next message, on a pointer that a masked lane reads through, and on one that
# cannot leave its buffer.
NUMBER, ARGUMENT, MASKED_POINTER, IN_BOUNDS_POINTER = 1, 2, 3, 4
# No line can stand in front of these, or none is needed.
_WITHOUT_LINE = frozenset(
    [Op.Label, Op.Phi, Op.Variable, Op.Branch, Op.BranchConditional, Op.Return, Op.FunctionEnd]
)


class SourceLine(NamedTuple):
    """The line of the source that the following instructions come from."""

    line: int


class Message(NamedTuple):
    """A text to print, or that of a failed assertion."""

    instruction: int  # One of those in `spirv.messages`.
    text: str


@dataclasses.dataclass(frozen=True)  # As a tuple, it would equal a line.
class IndexCheck:
    """An index and the size of its dimension, which the sanitizer compares. Nothing else does."""

    dimension: int


Mark = SourceLine | Message | IndexCheck


def resolve(builder: ModuleBuilder, marks: Sequence[Mark], file: str) -> None:
    """Replace the marks in a serialised kernel by lines, messages and the names of pointers."""
    module, constants = builder.module, Analysis(builder.module).constants
    roles = {x.target: x.parameters[0] for x in builder.annotations if _is_location(x)}
    builder.annotations = [x for x in builder.annotations if not _is_location(x)]
    source = builder.add_string(file)
    texts = {x: builder.add_string(x.text) for x in marks if isinstance(x, Message)}
    if texts:
        builder.add_extension("SPV_KHR_non_semantic_info")
    [void], own_set = module.find(Op.TypeVoid), builder.add_import(OWN_SET) if texts else 0
    old, builder.code = builder.code, []
    arguments: list[int] = []
    line = line_in_block = 0
    for each in old:
        role = roles.get(each.pointer if each.opcode == Op.Store else each.result)
        mark = None
        if role == MASKED_POINTER:
            builder.add_name(each.result, MASKED)
        elif role == IN_BOUNDS_POINTER:
            if each.opcode == Op.AccessChain:
                each = make(Op.InBoundsAccessChain, each.result_type, each.result, *each.operands)
        elif role and each.opcode == Op.Variable:
            continue
        elif role == ARGUMENT:
            arguments.append(each.object)
            continue
        elif role and isinstance(mark := marks[constants.integer(each.object)], SourceLine):
            line = mark.line
            continue
        if each.opcode == Op.Label:
            line_in_block = 0  # A line ends with its block.
        if line != line_in_block and each.opcode not in _WITHOUT_LINE:
            builder.add(Op.Line, source, line_in_block := line, 0)
        if isinstance(mark, Message):
            builder.emit(
                Op.ExtInst, void.result, own_set, mark.instruction, texts[mark], *arguments
            )
            arguments.clear()
        elif isinstance(mark, IndexCheck):
            comparison = builder.emit_bool(Op.ULessThan, *arguments)
            builder.add_name(comparison, f"{DIMENSION}{mark.dimension}")
            arguments.clear()
        else:
            builder.code.append(each)


def _is_location(annotation: Instruction) -> bool:
    return annotation.opcode == Op.Decorate and annotation.decoration == Decoration.Location
