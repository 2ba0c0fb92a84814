"""Byte-address buffers, which Slang binds once for each type that is loaded or stored."""

from collections import Counter

from vkrun.compilers.shaders.registers import places_of
from vkrun.compilers.shaders.repairs.declarations import move_first
from vkrun.spirv.builder import ModuleBuilder
from vkrun.spirv.generated_grammar import Decoration, Op, StorageClass
from vkrun.spirv.module import Instruction, Module, make

_BUFFERS = StorageClass.Uniform, StorageClass.StorageBuffer


def mark_aliased_views(module: Module) -> Module:
    """Say that the views of a buffer overlap. A driver may otherwise reorder their accesses."""
    code, places = ModuleBuilder(module), places_of(module)
    views = Counter(places.values())
    for variable, place in places.items():
        is_read_only = module.has(variable, Decoration.NonWritable)
        if views[place] > 1 and module.storage_class(variable) in _BUFFERS and not is_read_only:
            code.decorate(variable, Decoration.Aliased)
    return code.finish()


def store_bools_as_words(module: Module) -> Module:
    """Turn the vectors of booleans in buffers, which SPIR-V forbids, into vectors of words."""
    code = ModuleBuilder(module)
    bools = {
        each.result: each.component_count
        for each in module.find(Op.TypeVector)
        if module.define(each.component_type).opcode == Op.TypeBool
    }
    arrays = {x.result for x in module.find(Op.TypeRuntimeArray) if x.element_type in bools}
    if not arrays:
        return module
    words = {kind: code.declare(Op.TypeVector, code.uint, n) for kind, n in bools.items()}
    move_first(code, code.uint, *words.values())
    pointers = {
        each.result: each.type
        for each in module.find(Op.TypePointer)
        if each.storage_class in _BUFFERS and each.type in bools
    }

    def retype(each: Instruction) -> Instruction:
        if each.result in arrays:
            return each.replace(element_type=words[each.element_type])
        return each.replace(type=words[each.type]) if each.result in pointers else each

    def splat(kind: int, value: int) -> int:
        parts = [code.constant(value)] * bools[kind]
        return code.declare(Op.ConstantComposite, words[kind], *parts)

    def convert(each: Instruction) -> Instruction:
        is_access = each.opcode in (Op.Load, Op.Store)
        kind = pointers.get(module.define(each.pointer).result_type) if is_access else None
        if kind is None:
            return each
        if each.opcode == Op.Store:
            ones, zeros = splat(kind, 1), splat(kind, 0)
            return each.replace(object=code.emit(Op.Select, words[kind], each.object, ones, zeros))
        loaded = code.emit(Op.Load, words[kind], *each.operands)
        return make(Op.INotEqual, kind, each.result, loaded, splat(kind, 0))

    code.globals = [*map(retype, code.globals)]
    code.rewrite_code(convert)
    return code.finish()
