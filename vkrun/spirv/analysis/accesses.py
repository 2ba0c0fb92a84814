"""Every place at which an entry point reads or writes memory, and the source line of each."""

from collections.abc import Iterator
from typing import NamedTuple

from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.analysis.pointers import PointerPath
from vkrun.spirv.analysis.usage import READ, WRITE, Usage
from vkrun.spirv.generated_grammar import ATOMIC_OPS, DebugInfo, Op, StorageClass
from vkrun.spirv.module import Instruction, Words

SourceLine = tuple[str, int] | None
IMAGE_ACCESSES = {Op.ImageRead: "read", Op.ImageFetch: "read", Op.ImageWrite: "write"}
MATRIX_ACCESSES = Op.CooperativeMatrixLoadKHR, Op.CooperativeMatrixStoreKHR
# The lowering of MLIR gives this name to a pointer whose last index is 0 for a lane that is masked.
MASKED = "masked lane"
# The same gives this name, and a dimension's number, to the comparison of an index with its size.
DIMENSION = "index of dimension "
_MEMORY_OPERANDS = {
    Op.Load: 1,
    Op.Store: 2,
    Op.CopyMemory: 2,
    Op.CooperativeMatrixLoadKHR: 3,
    Op.CooperativeMatrixStoreKHR: 4,
}
_SPACES = {
    StorageClass.StorageBuffer: "buffer",
    StorageClass.Uniform: "buffer",
    StorageClass.PhysicalStorageBuffer: "address",
    StorageClass.Workgroup: "workgroup",
    StorageClass.Function: "local",
    StorageClass.Private: "local",
    StorageClass.PushConstant: "push",
    StorageClass.Image: "image",
}


class Access(NamedTuple):
    """One load, store or atomic."""

    instruction: Instruction
    # "read", "write", "atomic", "atomic load", or "merge": the AND and the OR that together store
    # a part of a word.
    kind: str
    space: str  # "buffer", "address", "workgroup", "local", "push" or "image".
    pointer: int  # It is 0 for an instruction that takes an image.
    path: PointerPath  # For an image it leads to that. It need not start at a variable.
    source: SourceLine

    @property
    def writes(self) -> bool:
        return self.kind in ("write", "atomic", "merge")


class Located(NamedTuple):
    """An instruction, with its line and what it does to memory."""

    instruction: Instruction
    source: SourceLine
    accesses: list[Access]


def located(analysis: Analysis, usage: Usage, function: int) -> Iterator[Located]:
    module, source = analysis.module, None
    debug_sets = {
        x.result for x in module.find(Op.ExtInstImport) if x.name == DebugInfo.IMPORT_NAME
    }
    for each in module.functions[function]:
        if each.opcode == Op.NoLine:
            source = None
        elif each.opcode == Op.Line:
            source = module.define(each.file, Op.String).string, each.line
        elif (
            each.opcode == Op.ExtInst
            and each.set in debug_sets
            and each.instruction == DebugInfo.DebugLine
        ):
            described, line, *_ = each.arguments
            file, *_ = module.define(described, Op.ExtInst).arguments
            source = module.define(file, Op.String).string, analysis.constants.integer(line)
        yield Located(each, source, list(_accesses(analysis, usage, each, source)))


def _accesses(
    analysis: Analysis, usage: Usage, instruction: Instruction, source: SourceLine
) -> Iterator[Access]:
    module = analysis.module
    if kind := IMAGE_ACCESSES.get(instruction.opcode):
        yield Access(
            instruction, kind, "image", 0, _path_of_image(analysis, instruction.image), source
        )
    # A copy reads before it writes.
    for pointer, use in reversed(usage.pointers_of(instruction)):
        if use & (READ | WRITE) and (space := _SPACES.get(module.storage_class(pointer))):
            path = analysis.pointers.from_root(pointer)
            if (root := module.define(path.variable)).opcode == Op.ImageTexelPointer:
                path = analysis.pointers.from_root(root.image)
            yield Access(
                instruction, _kind_of(usage, instruction, use), space, pointer, path, source
            )


def memory_operands(instruction: Instruction) -> Words:
    """Return the mask of a load's or a store's memory operands, and then their parameters."""
    position = _MEMORY_OPERANDS.get(instruction.opcode, len(instruction))
    return instruction.operands[position:] or (0,)


def _kind_of(usage: Usage, instruction: Instruction, use: int) -> str:
    if instruction.opcode not in ATOMIC_OPS:
        return "write" if use & WRITE else "read"
    if instruction.opcode == Op.AtomicLoad:
        return "atomic load"
    users = usage.users[instruction.pointer]
    is_pair = [each.opcode for each in users] == [Op.AtomicAnd, Op.AtomicOr]
    return "merge" if is_pair and not any(x.result in usage.users for x in users) else "atomic"


def _path_of_image(analysis: Analysis, image: int) -> PointerPath:
    source = analysis.module.define(image)
    while source.opcode in (Op.Image, Op.SampledImage, Op.CopyObject):
        inner, *_ = source.operands
        source = analysis.module.define(inner)
    if source.opcode == Op.Load:
        return analysis.pointers.from_root(source.pointer)
    return PointerPath(source.result, [])
