"""Reaching a kernel's buffers through their device addresses, which come as push constants.

The driver checks no bounds on such an access. So each address is clamped to its buffer, once for
all the accesses of a block that share it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from vkrun.spirv.analysis.lane_addresses import LaneAddresses, Terms
from vkrun.spirv.builder import ModuleBuilder
from vkrun.spirv.generated_grammar import (
    AddressingModel,
    BuiltIn,
    Capability,
    Decoration,
    GlslStd450,
    Op,
    Scope,
    StorageClass,
)
from vkrun.spirv.module import Instruction, Module, make

ADDRESS_BYTES = 8
_ENDS_OF_BLOCKS = Op.SelectionMerge, Op.LoopMerge, Op.Branch, Op.BranchConditional


class _AddressedBuffer(NamedTuple):
    """What the accesses to one variable need. The first two are ids."""

    address: int
    length: int
    stride: int


class AddressBuilder(ModuleBuilder):
    """Edits a kernel whose workgroup is one subgroup. It must `visit` each instruction in turn."""

    def __init__(self, module: Module, found: LaneAddresses, first_address: int) -> None:
        super().__init__(module)
        self.found, self.long = found, self.declare(Op.TypeInt, 64, 0)
        self._glsl = self.add_import(GlslStd450.IMPORT_NAME)
        self._push, self._first_member = self._extend_push_constants(first_address)
        self._lane_variable = self._declare_lane_id()
        self._buffers: dict[int, _AddressedBuffer] = {}
        self._lane_tests: dict[int, int] = {}  # For a set of lanes as bits, whether one is in it.
        self._starts: dict[object, int] = {}  # The addresses that the current block has computed.
        self._label = self.lane = 0
        self._sums: dict[Terms, int] = {}
        # By block, the sums that it can compute for later ones. The driver hoists none from a loop.
        self._hoisted: dict[int, list[Terms]] = {}
        for access in found.accesses:
            terms = self._in_order(access.position.terms)
            for count, (value, _) in enumerate(terms, 1):
                self._hoisted.setdefault(found.places[value][1], []).append(terms[:count])

    def finish(self) -> Module:
        self.set_models(addressing_model=AddressingModel.PhysicalStorageBuffer64)
        self.add_extension("SPV_KHR_physical_storage_buffer")
        self.allow_subgroups()
        for name in "PhysicalStorageBufferAddresses", "Int64", "GroupNonUniformShuffle":
            self.require(getattr(Capability, name))
        self.require(Capability.GroupNonUniformBallot)
        return super().finish()

    def visit(self, each: Instruction) -> None:
        """Emit what must stand in front of an instruction."""
        if each.opcode == Op.Label:
            self._label, self._starts = each.result, {}
        elif (
            self._label == self.found.first_block
            and not self._buffers
            and each.opcode not in (Op.Variable, Op.Line)
        ):
            self._emit_prologue()
        if each.opcode in _ENDS_OF_BLOCKS:
            for terms in self._hoisted.pop(self._label, ()):
                self._sum_of(terms)

    def _extend_push_constants(self, first_address: int) -> tuple[int, int]:
        """Add a member for each address. Return the variable, and the first of those members."""
        module, count = self.module, len(self.found.least_lengths)
        variables = module.find(Op.Variable)
        old = next((x for x in variables if x.storage_class == StorageClass.PushConstant), None)
        old_block = module.define(module.pointee(old.result)) if old else make(Op.TypeStruct, 0)
        members = old_block.member_types
        block = self.declare(Op.TypeStruct, *members, *[self.long] * count)
        self.decorate(block, Decoration.Block)
        offsets = [
            module.decoration(old_block.result, Decoration.Offset, number) or 0
            for number in range(len(members))
        ]
        offsets += (first_address + ADDRESS_BYTES * number for number in range(count))
        for number, offset in enumerate(offsets):
            self.decorate_member(block, number, Decoration.Offset, offset)
        if old is None:
            return self.variable(StorageClass.PushConstant, block), 0
        self.retype_variable(old, block)
        return old.result, len(members)

    def _declare_lane_id(self) -> int:
        wanted = BuiltIn.SubgroupLocalInvocationId
        for each in self.module.find(Op.Variable):
            if self.module.decoration(each.result, Decoration.BuiltIn) == wanted:
                return each.result
        variable = self.variable(StorageClass.Input, self.uint)
        self.decorate(variable, Decoration.BuiltIn, wanted)
        [entry] = self.entry_points
        self.entry_points = [entry.replace(interface=(*entry.interface, variable))]
        return variable

    def _emit_prologue(self) -> None:
        """Emit what all accesses share. In a loop, the lane's number would not stay a constant."""
        module, found = self.module, self.found
        pointer = self.declare(Op.TypePointer, StorageClass.PushConstant, self.long)
        for number, variable in enumerate(found.least_lengths, self._first_member):
            member = self.emit(Op.AccessChain, pointer, self._push, self.constant(number))
            known, block = found.length_of(variable), module.pointee(variable)
            [array] = module.define(block).member_types
            self._buffers[variable] = _AddressedBuffer(
                self.emit(Op.Load, self.long, member),
                self.constant(known) if known else self.emit_uint(Op.ArrayLength, variable, 0),
                module.decoration(array, Decoration.ArrayStride) or 0,
            )
        self.lane = self.emit_uint(Op.Load, self._lane_variable)
        own_bit = self.emit_uint(Op.ShiftLeftLogical, self.constant(1), self.lane)
        layouts = {x.position.offsets for x in found.accesses} | {(*range(found.lanes),)}
        sets = {x for layout in layouts for x in _lanes_by_offset(layout).values()}
        for lanes in sorted(sets | {(1 << found.lanes) - 1}):
            masked = self.emit_uint(Op.BitwiseAnd, own_bit, self.constant(lanes))
            self._lane_tests[lanes] = self.emit_bool(Op.INotEqual, masked, self.constant(0))

    def by_lane(self, type_: int, offsets: Sequence[int], values: dict[int, int]) -> int:
        """Emit, in each lane, the value that belongs to its own offset. LLVM folds the choice."""
        chosen = 0
        for offset, lanes in _lanes_by_offset(offsets).items():
            test, own = self._lane_tests[lanes], values[offset]
            chosen = self.emit(Op.Select, type_, test, own, chosen) if chosen else own
        return chosen

    def in_each_lane(self, type_: int, value: int) -> int:
        """Emit a uniform value in such a way that the driver holds it in a vector."""
        always = self._lane_tests[(1 << self.found.lanes) - 1]
        return self.emit(Op.Select, type_, always, value, self.declare(Op.ConstantNull, type_))

    def shuffled(self, type_: int, value: int, source: int) -> int:
        """Emit another lane's value. Only in 32 bits is that one instruction."""
        kind, scope = self.module.define(type_), self.constant(Scope.Subgroup)
        if kind.width >= 32:
            return self.emit(Op.GroupNonUniformShuffle, type_, scope, value, source)
        word = self.emit_uint(Op.GroupNonUniformShuffle, scope, self.as_word(type_, value), source)
        return self.emit(Op.Bitcast, type_, self.emit(Op.UConvert, self._narrow(kind), word))

    def as_word(self, type_: int, value: int) -> int:
        """Emit the bits of a number of at most 32."""
        kind = self.module.define(type_)
        if kind.width == 32:
            return self.emit_uint(Op.Bitcast, value)
        return self.emit_uint(Op.UConvert, self.emit(Op.Bitcast, self._narrow(kind), value))

    def _narrow(self, kind: Instruction) -> int:
        self.require(Capability.Int16 if kind.width == 16 else Capability.Int8)
        return self.declare(Op.TypeInt, kind.width, 0)

    def start_of(self, variable: int, terms: Terms, span: range) -> int:
        """Emit the address of some elements, given their distances from a uniform index."""
        if (key := (variable, terms, span)) not in self._starts:
            first = self.clamped(variable, self.in_first_lane(terms, span.start), len(span))
            self._starts[key] = self.address_of(variable, first)
        return self._starts[key]

    def in_first_lane(self, terms: Terms, constant: int) -> int:
        """Emit the sum of a constant and of some terms, as they are in lane 0."""
        return self.emit_uint(Op.IAdd, self._sum_of(self._in_order(terms)), self.constant(constant))

    def _in_order(self, terms: Terms) -> Terms:
        """Return terms in the order of their definitions."""
        return tuple(sorted(terms, key=lambda term: self.found.places[term[0]]))

    def _sum_of(self, terms: Terms) -> int:
        """Return the sum of some terms in lane 0. It is emitted in the block of the last one."""
        zero = self.constant(0)
        if terms and terms not in self._sums:
            value, factor = terms[-1]
            if value in self.found.reaches:
                scope = self.constant(Scope.Subgroup)
                value = self.emit_uint(Op.GroupNonUniformBroadcast, scope, value, zero)
            product = self.emit_uint(Op.IMul, value, self.constant(factor))
            self._sums[terms] = self.emit_uint(Op.IAdd, self._sum_of(terms[:-1]), product)
        return self._sums.get(terms, zero)

    def clamped(self, variable: int, first: int, count: int) -> int:
        """Emit an index, or else the last one from which a buffer has so many elements."""
        last = self.emit_uint(Op.ISub, self._buffers[variable].length, self.constant(count))
        return self.extreme(GlslStd450.UMin, first, last)

    def address_of(self, variable: int, index: int) -> int:
        buffer, long = self._buffers[variable], self.long
        stride = self.declare(Op.Constant, long, buffer.stride, 0)
        distance = self.emit(Op.IMul, long, self.emit(Op.UConvert, long, index), stride)
        return self.emit(Op.IAdd, long, buffer.address, distance)

    def pointer_to(self, pointee: int, address: int) -> int:
        pointer = self.declare(Op.TypePointer, StorageClass.PhysicalStorageBuffer, pointee)
        return self.emit(Op.ConvertUToPtr, pointer, address)

    def extreme(self, which: int, a: int, b: int) -> int:
        return self.emit_uint(Op.ExtInst, self._glsl, which, a, b)


def _lanes_by_offset(offsets: Sequence[int]) -> dict[int, int]:
    """Return the lanes that have each offset, as bits."""
    lanes: dict[int, int] = {}
    for lane, offset in enumerate(offsets):
        lanes[offset] = lanes.get(offset, 0) | 1 << lane
    return lanes
