"""Moving vectors as 64-bit words, for drivers that load and store each component on its own."""

from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.analysis.pointers import CHAINS
from vkrun.spirv.builder import ModuleBuilder
from vkrun.spirv.generated_grammar import Capability, Decoration, Op, StorageClass
from vkrun.spirv.module import Instruction, make


def with_wide_accesses(analysis: Analysis) -> bytes:
    """Return the module with 64-bit words in each array of vectors that are only moved whole."""
    module, builder = analysis.module, ModuleBuilder(analysis.module)
    [entry] = module.find(Op.EntryPoint)
    users = analysis.usage(entry.entry_point).users
    words: dict[int, int] = {}  # For each pointer, the new type of what it points to.
    for variable in module.find(Op.Variable):
        chains = users.get(variable.result, [])
        is_plain = variable.storage_class == StorageClass.StorageBuffer and all(
            chain.opcode in CHAINS
            and len(chain.indexes) == 2
            and all(x.opcode in (Op.Load, Op.Store) for x in users.get(chain.result, ()))
            for chain in chains
        )
        if is_plain and chains and (word := _retype(analysis, builder, variable)):
            words.update((chain.result, word) for chain in chains)

    def rewrite(each: Instruction) -> Instruction:
        if each.result in words:
            pointer = builder.declare(
                Op.TypePointer, StorageClass.StorageBuffer, words[each.result]
            )
            return each.replace(result_type=pointer)
        if each.opcode == Op.Store and each.pointer in words:
            return each.replace(object=builder.emit(Op.Bitcast, words[each.pointer], each.object))
        if each.opcode == Op.Load and each.pointer in words:
            loaded = builder.emit(Op.Load, words[each.pointer], *each.operands)
            return make(Op.Bitcast, each.result_type, each.result, loaded)
        return each

    if words:
        builder.rewrite_code(rewrite)
        builder.require(Capability.Int64)
    return builder.finish().to_bytes()


def _retype(analysis: Analysis, builder: ModuleBuilder, variable: Instruction) -> int | None:
    """Declare the variable anew, and give its type of element. None if it has no such vectors."""
    module = analysis.module
    block = module.define(module.pointee(variable.result))
    if block.opcode != Op.TypeStruct or len(block.member_types) != 1:
        return None
    array = module.define(*block.member_types)
    if array.opcode not in (Op.TypeArray, Op.TypeRuntimeArray):
        return None
    vector = module.define(array.element_type)
    if vector.opcode != Op.TypeVector or module.decoration(block.result, Decoration.Offset, 0):
        return None
    width = module.define(vector.component_type).width
    count, rest = divmod(width * vector.component_count, 64)
    if rest or width == 64:
        return None
    long = builder.declare(Op.TypeInt, 64, 0)
    word = builder.declare(Op.TypeVector, long, count) if count > 1 else long
    items = builder.declare(array.opcode, word, *array.operands[1:])
    builder.decorate(items, Decoration.ArrayStride, 8 * count)
    wide = builder.declare(Op.TypeStruct, items)
    builder.decorate(wide, Decoration.Block)
    builder.decorate_member(wide, 0, Decoration.Offset, 0)
    builder.retype_variable(variable, wide)
    return word
