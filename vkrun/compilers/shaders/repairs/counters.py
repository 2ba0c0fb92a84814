"""The counters of structured buffers, from the marks that `library/counters.slang` leaves."""

from vkrun.base.errors import InputError
from vkrun.compilers.shaders.registers import first_free, places_of
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.builder import ModuleBuilder
from vkrun.spirv.generated_grammar import Decoration, MemorySemantics, Op, Scope, StorageClass
from vkrun.spirv.module import Instruction, Module, make

SUFFIX = ".counter"  # As Slang names the counter of an append buffer.
_INCREMENT, _DECREMENT = 1, 2  # The member that a mark asks about.


def add_counters(module: Module) -> Module:
    """Give each buffer whose counter is used a second buffer, of one word, in a free binding."""
    marks = {x for x in module.find(Op.ArrayLength) if _is_mark(module, x)}
    if not marks:
        return module
    code, pointers = ModuleBuilder(module), Analysis(module).pointers
    places, counters = places_of(module), dict[int, int]()

    def count(each: Instruction) -> Instruction:
        if each not in marks:
            return each
        path = pointers.trace(each.structure)
        if path is None:
            raise InputError("a counter is used through a buffer that is chosen at run time")
        if path.variable not in counters:
            counter = counters[path.variable] = _declare_counter(code, module, path.variable)
            group, binding = places[counter] = first_free(
                [*places.values()], places[path.variable][0]
            )
            code.decorate(counter, Decoration.DescriptorSet, group)
            code.decorate(counter, Decoration.Binding, binding)
        kind = code.declare(Op.TypePointer, module.storage_class(path.variable), code.uint)
        word = code.chain(kind, path, [*path.indices, code.constant(0)], counters[path.variable])
        operands = word, code.constant(Scope.Device), code.constant(MemorySemantics.Relaxed)
        if each.operands[1] == _INCREMENT:  # It gives the old value, and a decrement the new one.
            return make(Op.AtomicIIncrement, code.uint, each.result, *operands)
        before = code.emit_uint(Op.AtomicIDecrement, *operands)
        return make(Op.ISub, code.uint, each.result, before, code.constant(1))

    code.rewrite_code(count)
    return code.finish()


def _is_mark(module: Module, length: Instruction) -> bool:
    block = module.define(module.pointee(length.structure))
    return len(block.member_types) == 1 and length.operands[1] in (_INCREMENT, _DECREMENT)


def _declare_counter(code: ModuleBuilder, module: Module, buffer: int) -> int:
    """Return a new variable: a block of one word, or an array of them like the buffer's."""
    storage, outer = module.storage_class(buffer), module.define(module.pointee(buffer))
    kind = block = code.declare(Op.TypeStruct, code.uint)
    is_legacy = storage == StorageClass.Uniform
    code.decorate(block, Decoration.BufferBlock if is_legacy else Decoration.Block)
    code.decorate_member(block, 0, Decoration.Offset, 0)
    if outer.opcode in (Op.TypeArray, Op.TypeRuntimeArray):
        kind = code.declare(outer.opcode, block, *outer.operands[1:])
    counter = code.variable(storage, kind)
    code.share_entry_points(buffer, counter)
    code.add_name(counter, f"{module.name(buffer)}{SUFFIX}")
    return counter
