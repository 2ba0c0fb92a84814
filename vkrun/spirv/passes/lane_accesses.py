"""Turning gathers into the processor's vector loads, and two scatters into one, for lavapipe.

Lavapipe gathers whenever lanes have different addresses, even neighbouring ones, and that takes as
long as fifty multiplications. But it loads through a uniform device address with no check. So here
the subgroup loads the element of every lane in that way, and each lane selects its own. LLVM knows
the lane numbers, and merges those loads and selections into one instruction.

Every store is a scatter, whose time depends only on the number of lanes. So two stores become one,
in which each lane writes two neighbouring elements.

A loop's counter is kept in a vector. Lavapipe would read a uniform one from the first active lane,
and find that lane from the counter's test, so each iteration would wait 60 cycles for the last.
"""

from collections.abc import Sequence

from vkrun.base.integers import round_up
from vkrun.spirv.analysis.lane_addresses import LaneAddresses, LaneLoad, StorePair
from vkrun.spirv.generated_grammar import GlslStd450, MemoryAccess, Op, Scope, StorageClass
from vkrun.spirv.module import Instruction, Module, make
from vkrun.spirv.passes.addressed_buffers import ADDRESS_BYTES, AddressBuilder


def with_lane_accesses(module: Module, found: LaneAddresses, push_bytes: int) -> bytes:
    """Return the module with those loads and stores rewritten. It must have kept their ids.

    It takes the address of each variable in `found.least_lengths` as a push constant, in that
    order, from the first multiple of 8 after its own `push_bytes`.
    """
    code = AddressBuilder(module, found, round_up(push_bytes, ADDRESS_BYTES))

    copies = {each.copy: each.phi for each in found.counters.values()}

    def rewrite(each: Instruction) -> Instruction:
        code.visit(each)
        if counter := found.counters.get(each.result):
            step = code.in_each_lane(code.uint, code.constant(counter.step))
            return make(Op.IAdd, each.result_type, each.result, counter.phi, step)
        if phi := copies.get(each.result):
            operands = code.constant(Scope.Subgroup), phi, code.constant(0)
            return make(Op.GroupNonUniformBroadcast, each.result_type, each.result, *operands)
        if each.result in found.lane_ids:  # The driver would divide to find its local id.
            return make(Op.CopyObject, each.result_type, each.result, code.lane)
        if load := found.loads.get(each.result):
            value = (_through_windows if load.windows else _exactly)(code, load, each.result_type)
            return make(Op.CopyObject, each.result_type, each.result, value)
        if each.opcode == Op.Store and (pair := found.stores.get(each)):
            return _paired_store(code, pair) if each == pair.last else make(Op.Nop)
        return each

    code.rewrite_code(rewrite)
    code.code = [each for each in code.code if each.opcode != Op.Nop]
    return code.finish().to_bytes()


def _exactly(code: AddressBuilder, load: LaneLoad, type_: int) -> int:
    """Load elements whose distances from a uniform index are known."""
    address, lanes = code.start_of(load.variable, load.position.terms, load.span), code.found.lanes
    offsets, kind = [x - load.span.start for x in load.position.offsets], code.module.define(type_)
    first = min(offsets[0] & -2, len(load.span) - 2 * lanes)
    if first >= 0 and offsets == [*range(offsets[0], first + 2 * lanes, 2)]:
        # Every second element. LLVM would insert them one by one.
        place = code.emit_uint(Op.IAdd, code.lane, code.lane)
        place = code.emit_uint(Op.IAdd, place, code.constant(offsets[0] - first))
        return _picked(code, load, type_, address, range(first, first + 2 * lanes), place)
    value = _elements(code, load, type_, address, offsets)
    # One half is widened in three instructions, and a vector of them in one.
    is_one_half = kind.opcode == Op.TypeFloat and kind.width == 16 and len({*offsets}) == 1
    return code.in_each_lane(type_, value) if is_one_half else value


def _through_windows(code: AddressBuilder, load: LaneLoad, type_: int) -> int:
    """Load whole runs of elements from lane 0's on, and let each lane pick its own."""
    terms, offsets = load.position
    first = code.extreme(GlslStd450.SMax, code.in_first_lane(terms, offsets[0]), code.constant(0))
    first = code.clamped(load.variable, first, len(load.span))
    place = code.emit_uint(Op.ISub, load.index_id, first)
    value = _picked(code, load, type_, code.address_of(load.variable, first), load.span, place)
    if not load.may_be_outside:
        return value
    is_inside = code.emit_bool(Op.ULessThan, place, code.constant(len(load.span)))
    return code.emit(Op.Select, type_, is_inside, value, code.declare(Op.ConstantNull, type_))


def _picked(
    code: AddressBuilder, load: LaneLoad, type_: int, address: int, window: range, place: int
) -> int:
    """Load all the elements of a window, and return the one at each lane's place in it."""
    lanes, value = code.found.lanes, 0
    source = code.emit_uint(Op.BitwiseAnd, place, code.constant(lanes - 1))
    for start in range(0, len(window), lanes):
        run = _elements(code, load, type_, address, window[start : start + lanes])
        picked = code.shuffled(type_, run, source)
        is_earlier = start and code.emit_bool(Op.ULessThan, place, code.constant(start))
        value = code.emit(Op.Select, type_, is_earlier, value, picked) if start else picked
    return value


def _elements(
    code: AddressBuilder, load: LaneLoad, type_: int, address: int, offsets: Sequence[int]
) -> int:
    """Return, in each lane, the element at its own one of these distances from an address."""
    kind, block = code.module.define(type_), code.module.pointee(load.variable)
    scalar = code.module.define(kind.component_type) if kind.opcode == Op.TypeVector else kind
    element = code.declare(Op.TypePointer, StorageClass.PhysicalStorageBuffer, type_)
    pointer, member, loaded = code.pointer_to(block, address), code.constant(0), {}
    for offset in dict.fromkeys(offsets):
        place = code.emit(Op.AccessChain, element, pointer, member, code.constant(offset))
        loaded[offset] = code.emit(Op.Load, type_, place, MemoryAccess.Aligned, scalar.width // 8)
    return code.by_lane(type_, offsets, loaded)


def _paired_store(code: AddressBuilder, pair: StorePair) -> Instruction:
    """Return a store in which the lower lanes write the first value, and the upper the second."""
    lanes, kind = code.found.lanes, code.module.type_of(pair.values[0])
    scope, nbytes = code.constant(Scope.Subgroup), kind.width // 8
    words = [code.as_word(kind.result, value) for value in pair.values]
    is_lower = code.emit_bool(Op.ULessThan, code.lane, code.constant(lanes // 2))
    doubled = code.emit_uint(Op.IAdd, code.lane, code.lane)
    halves = []
    for half in range(2):
        source = code.emit_uint(Op.IAdd, doubled, code.constant(half))
        source = code.emit_uint(Op.BitwiseAnd, source, code.constant(lanes - 1))
        picked = (code.emit_uint(Op.GroupNonUniformShuffle, scope, x, source) for x in words)
        halves.append(code.emit_uint(Op.Select, is_lower, *picked))
    if kind.width == 32:
        both = code.emit(Op.CompositeConstruct, code.declare(Op.TypeVector, code.uint, 2), *halves)
        wide, value = code.long, code.emit(Op.Bitcast, code.long, both)
    else:
        high = code.emit_uint(Op.ShiftLeftLogical, halves[1], code.constant(kind.width))
        wide, value = code.uint, code.emit_uint(Op.BitwiseOr, halves[0], high)
    offsets, span = pair.position.offsets, pair.span
    distances = {
        x: code.declare(Op.Constant, code.long, (x - span.start) * nbytes, 0) for x in offsets
    }
    start = code.start_of(pair.variable, pair.position.terms, span)
    address = code.emit(Op.IAdd, code.long, start, code.by_lane(code.long, offsets, distances))
    # The address may be aligned only to one element, which no scatter minds.
    return make(Op.Store, code.pointer_to(wide, address), value, MemoryAccess.Aligned, 2 * nbytes)
