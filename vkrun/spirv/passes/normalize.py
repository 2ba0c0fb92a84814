"""The changes that fit a module to a launch."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vkrun.base.errors import InputError, UnsupportedError, printable, quoted
from vkrun.spirv.analysis.constants import signed
from vkrun.spirv.analysis.reflect import Reflector
from vkrun.spirv.analysis.usage import CHAINS, Usage
from vkrun.spirv.builder import Editor
from vkrun.spirv.generated_grammar import BuiltIn, Decoration, ExecutionMode, Op
from vkrun.spirv.interface import Binding, EntryPoint, SpecConstant
from vkrun.spirv.module import Instruction, Module, decode_string, encode_string
from vkrun.spirv.packing import pack_scalar
from vkrun.spirv.passes.confine import Indexer, confine

ENTRY_NAME = "main"


class Adjustment(NamedTuple):
    """How one binding differs from a buffer of its own that starts and ends where it should."""

    shift: int = 0  # Bytes bound in front of the argument, to reach an aligned offset.
    surplus: int = 0  # Elements bound behind it, which OpArrayLength must not count.
    limit: int | None = None  # For its indices, if they must be confined.
    aliased: bool = False  # It shares memory with another binding.


def specialize(reflector: Reflector, values: Mapping[str | int, object]) -> Module:
    """Write specialization constants, given by name or id, into the module as its defaults."""
    declared = reflector.spec_constants()
    replacements = {}
    for key, value in values.items():
        chosen = {c.id for c in declared.values() if str(key) in (c.name, str(c.id))}
        if not chosen:
            distinct = reflector.reflection.spec_constants
            known = ", ".join(printable(c.name or str(c.id)) for c in distinct) or "none"
            raise InputError(
                f"no specialization constant is called {quoted(str(key))}; the kernel has: {known}"
            )
        for target, constant in declared.items():
            if constant.id in chosen:
                if target in replacements:
                    raise InputError(f"specialization constant {constant.id} is given twice")
                head = reflector.module.define(target)[1:3]
                replacements[target] = _spec_constant(head, constant, value)
    module = reflector.module
    swapped = {module.define(target): new for target, new in replacements.items()}
    return Module(
        module.version_word, module.bound, (swapped.get(i, i) for i in module.instructions)
    )


def _spec_constant(head: Instruction, constant: SpecConstant, value: object) -> Instruction:
    what = f"specialization constant {printable(constant.name or str(constant.id))}"
    scalar = constant.type
    bits = int.from_bytes(pack_scalar(scalar, value, what), "little")
    if scalar.name == "bool":
        return (Op.SpecConstantTrue if bits else Op.SpecConstantFalse, *head)
    if scalar.name[0] == "i":
        bits = signed(bits, scalar.size * 8)  # A narrow literal is sign-extended to its word.
    words = [bits >> shift & 0xFFFFFFFF for shift in range(0, scalar.size * 8, 32)]
    return (Op.SpecConstant, *head, *words)


def normalize(reflector: Reflector, entry: EntryPoint, adjustments: Sequence[Adjustment]) -> bytes:
    """The form that every backend takes: one entry point, "main", with bindings 0..n-1 of set 0."""
    editor = Editor(reflector.module)
    pairs = list(zip(entry.bindings, adjustments, strict=True))
    usage = Usage(reflector.module, entry.function)
    limits = {v: a.limit for binding, a in pairs for v in binding.variables if a.limit is not None}
    if limits:
        confine(reflector, editor, usage, limits)
    _keep_one_entry(editor, entry, reflector.size_constants)
    _renumber(editor, pairs)
    surpluses = {v: change.surplus for binding, change in pairs for v in binding.variables}
    if any(surpluses.values()):
        _trim_lengths(reflector, editor, usage, surpluses)
    for binding, change in pairs:
        for variable in binding.variables if change.shift else ():
            _shift(reflector, editor, usage, variable, change.shift)
    return editor.finish().to_bytes()


def _keep_one_entry(editor: Editor, entry: EntryPoint, size_constants: list[int]) -> None:
    """Its local size is stated once, as a literal: the driver must use the one that was checked."""
    built_ins = {
        (Op.Decorate, c, Decoration.BuiltIn, BuiltIn.WorkgroupSize) for c in size_constants
    }
    # Unlike LocalSizeId, it needs no device feature.
    literal_size = Op.ExecutionMode, entry.function, ExecutionMode.LocalSize, *entry.local_size
    size_modes = ExecutionMode.LocalSizeId, ExecutionMode.LocalSize
    kept: list[Instruction] = []
    named = False
    for instruction in editor.preamble:
        if instruction[0] == Op.EntryPoint:
            if not named and instruction[2] == entry.function:
                interface = instruction[3 + decode_string(instruction[3:])[1] :]
                kept.append((*instruction[:3], *encode_string(ENTRY_NAME), *interface))
                kept.append(literal_size)
                named = True
        elif instruction[0] in (Op.ExecutionMode, Op.ExecutionModeId):
            if instruction[1] == entry.function and instruction[2] not in size_modes:
                kept.append(instruction)
        elif instruction not in built_ins:
            kept.append(instruction)
    editor.preamble = kept


def _renumber(editor: Editor, pairs: list[tuple[Binding, Adjustment]]) -> None:
    """Also takes back the promises that sharing memory would break."""
    variables = {variable for binding, _ in pairs for variable in binding.variables}
    aliased = {v for binding, change in pairs if change.aliased for v in binding.variables}
    promises = (Decoration.Restrict, Decoration.NonWritable, Decoration.Aliased)

    def is_stale(instruction: Instruction) -> bool:
        if instruction[0] == Op.MemberDecorate:
            return bool(aliased) and instruction[3] in promises
        if instruction[0] != Op.Decorate:
            return False
        if instruction[2] in (Decoration.DescriptorSet, Decoration.Binding):
            return instruction[1] in variables
        return instruction[1] in aliased and instruction[2] in promises

    editor.preamble = [instruction for instruction in editor.preamble if not is_stale(instruction)]
    for number, (binding, change) in enumerate(pairs):
        for variable in binding.variables:
            editor.decorate(variable, Decoration.DescriptorSet, 0)
            editor.decorate(variable, Decoration.Binding, number)
            if change.aliased:
                editor.decorate(variable, Decoration.Aliased)


def _trim_lengths(
    reflector: Reflector, editor: Editor, usage: Usage, surpluses: dict[int, int]
) -> None:
    indexer = Indexer(reflector, editor)
    queries = {i for i in usage.instructions() if i[0] == Op.ArrayLength}

    def trim(instruction: Instruction) -> list[Instruction] | None:
        if instruction not in queries:
            return None
        access = indexer.trace(instruction[3])
        if access is None:
            raise UnsupportedError(
                "the length of a padded buffer is read through a variable pointer"
            )
        code: list[Instruction] = []
        length = editor.emit(code, Op.ArrayLength, instruction[1], *instruction[3:])
        surplus = editor.constant(surpluses.get(access.variable, 0))
        return [*code, (Op.ISub, *instruction[1:3], length, surplus)]

    editor.replace_code(trim)


def _can_shift(usage: Usage, variable: int) -> bool:
    """Whether the variable can take a new block type without any other id changing its type."""
    return all(
        user[0] == Op.ArrayLength or (user[0] in CHAINS and len(user) > 4)
        for user in usage.users.get(variable, ())
    )


def _shift(reflector: Reflector, editor: Editor, usage: Usage, variable: int, shift: int) -> None:
    """Give the variable a block type of its own, with every member `shift` bytes further in."""
    module = reflector.module
    old_block = module.define(module.pointee(variable))
    if old_block[0] != Op.TypeStruct or not _can_shift(usage, variable):
        raise UnsupportedError("an argument overlaps another at an offset that cannot be bound")
    block, pointer = editor.new_id(), editor.new_id()
    for decoration in list(editor.preamble):
        if decoration[0] in (Op.Decorate, Op.MemberDecorate) and decoration[1] == old_block[1]:
            operands = list(decoration[2:])
            if decoration[0] == Op.MemberDecorate and operands[1:-1] == [Decoration.Offset]:
                operands[2] += shift
            editor.preamble.append((decoration[0], block, *operands))
    declaration = module.define(variable)
    position = editor.globals.index(declaration)
    editor.globals[position : position + 1] = [
        (Op.TypeStruct, block, *old_block[2:]),
        (Op.TypePointer, pointer, declaration[3], block),
        (Op.Variable, pointer, *declaration[2:]),
    ]
