"""Turning gathers into the processor's vector loads, for lavapipe.

Lavapipe gathers whenever lanes have different addresses, even neighbouring ones, and that takes as
long as fifty multiplications. But it loads through a uniform device address with no check. So here
the subgroup loads the element of every lane in that way, and each lane selects its own. LLVM knows
the lane numbers, and merges those loads and selections into one instruction.

Each address is clamped to its buffer, once for all the loads of a block that share it.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from vkrun.base.integers import round_up
from vkrun.spirv.analysis.lane_addresses import LaneAddresses, LaneLoad, Terms
from vkrun.spirv.builder import ModuleBuilder
from vkrun.spirv.generated_grammar import (
    AddressingModel,
    BuiltIn,
    Capability,
    Decoration,
    GlslStd450,
    MemoryAccess,
    Op,
    Scope,
    StorageClass,
)
from vkrun.spirv.module import Instruction, Module, make

ADDRESS_BYTES = 8
_ENDS_OF_BLOCKS = Op.SelectionMerge, Op.LoopMerge, Op.Branch, Op.BranchConditional


class _AddressedBuffer(NamedTuple):
    """What the loads of one variable need. The first two are ids."""

    address: int
    length: int
    block: int
    stride: int


def with_vector_loads(module: Module, found: LaneAddresses, push_bytes: int) -> bytes:
    """Return the module with those loads rewritten. It must have kept their ids.

    It takes the address of each variable in `found.least_lengths` as a push constant, in that
    order, from the first multiple of 8 after its own `push_bytes`.
    """
    return _Rewriter(module, found, round_up(push_bytes, ADDRESS_BYTES)).run()


class _Rewriter:
    """Rewrites one module."""

    def __init__(self, module: Module, found: LaneAddresses, first_address: int) -> None:
        self._module, self._found = module, found
        self._builder = builder = ModuleBuilder(module)
        self._long = builder.declare(Op.TypeInt, 64, 0)
        self._glsl = builder.add_import(GlslStd450.IMPORT_NAME)
        self._push, self._first_member = self._extend_push_constants(first_address)
        self._lane_variable = self._declare_lane_id()
        self._buffers: dict[int, _AddressedBuffer] = {}
        self._lane_tests: dict[int, int] = {}  # For a set of lanes as bits, whether one is in it.
        self._in_block: dict[object, int] = {}  # What the current block has computed.
        self._label = self._lane = 0
        self._sums: dict[Terms, int] = {}
        # By block, the sums that it can compute for later ones. The driver hoists none from a loop.
        self._hoisted: dict[int, list[Terms]] = {}
        for load in found.loads.values():
            terms = self._in_order(load.position.terms)
            for count, (value, _) in enumerate(terms, 1):
                self._hoisted.setdefault(found.places[value][1], []).append(terms[:count])

    def run(self) -> bytes:
        builder = self._builder
        builder.rewrite_code(self._rewrite)
        builder.set_models(addressing_model=AddressingModel.PhysicalStorageBuffer64)
        builder.add_extension("SPV_KHR_physical_storage_buffer")
        builder.allow_subgroups()
        for name in "PhysicalStorageBufferAddresses", "Int64", "GroupNonUniformShuffle":
            builder.require(getattr(Capability, name))
        builder.require(Capability.GroupNonUniformBallot)
        return builder.finish().to_bytes()

    def _extend_push_constants(self, first_address: int) -> tuple[int, int]:
        """Add a member for each address. Return the variable, and the first of those members."""
        module, builder, count = self._module, self._builder, len(self._found.least_lengths)
        variables = module.find(Op.Variable)
        old = next((x for x in variables if x.storage_class == StorageClass.PushConstant), None)
        old_block = module.define(module.pointee(old.result)) if old else make(Op.TypeStruct, 0)
        members = old_block.member_types
        block = builder.declare(Op.TypeStruct, *members, *[self._long] * count)
        builder.decorate(block, Decoration.Block)
        offsets = [
            module.decoration(old_block.result, Decoration.Offset, number) or 0
            for number in range(len(members))
        ]
        offsets += (first_address + ADDRESS_BYTES * number for number in range(count))
        for number, offset in enumerate(offsets):
            builder.decorate_member(block, number, Decoration.Offset, offset)
        if old is None:
            return builder.variable(StorageClass.PushConstant, block), 0
        builder.retype_variable(old, block)
        return old.result, len(members)

    def _declare_lane_id(self) -> int:
        builder, wanted = self._builder, BuiltIn.SubgroupLocalInvocationId
        for each in self._module.find(Op.Variable):
            if self._module.decoration(each.result, Decoration.BuiltIn) == wanted:
                return each.result
        variable = builder.variable(StorageClass.Input, builder.uint)
        builder.decorate(variable, Decoration.BuiltIn, wanted)
        [entry] = builder.entry_points
        builder.entry_points = [entry.replace(interface=(*entry.interface, variable))]
        return variable

    def _rewrite(self, each: Instruction) -> Instruction:
        if each.opcode == Op.Label:
            self._label, self._in_block = each.result, {}
        elif (
            self._label == self._found.first_block
            and not self._buffers
            and each.opcode not in (Op.Variable, Op.Line)
        ):
            self._emit_prologue()
        if each.opcode in _ENDS_OF_BLOCKS:
            for terms in self._hoisted.pop(self._label, ()):
                self._sum_of(terms)
        if each.result in self._found.lane_ids:  # The driver would divide to find its local id.
            return make(Op.CopyObject, each.result_type, each.result, self._lane)
        if load := self._found.loads.get(each.result):
            read = self._through_windows if load.windows else self._exactly
            return make(Op.CopyObject, each.result_type, each.result, read(load, each.result_type))
        return each

    def _emit_prologue(self) -> None:
        """Emit what all loads share. Inside a loop, the lane's number would not stay a constant."""
        module, builder, found = self._module, self._builder, self._found
        pointer = builder.declare(Op.TypePointer, StorageClass.PushConstant, self._long)
        for number, variable in enumerate(found.least_lengths, self._first_member):
            member = builder.emit(Op.AccessChain, pointer, self._push, builder.constant(number))
            known, block = found.length_of(variable), module.pointee(variable)
            [array] = module.define(block).member_types
            self._buffers[variable] = _AddressedBuffer(
                builder.emit(Op.Load, self._long, member),
                builder.constant(known)
                if known
                else builder.emit_uint(Op.ArrayLength, variable, 0),
                block,
                module.decoration(array, Decoration.ArrayStride) or 0,
            )
        self._lane = builder.emit_uint(Op.Load, self._lane_variable)
        own_bit = builder.emit_uint(Op.ShiftLeftLogical, builder.constant(1), self._lane)
        layouts = {x.position.offsets for x in found.loads.values()} | {(*range(found.lanes),)}
        for lanes in sorted({x for layout in layouts for x in _lanes_by_offset(layout).values()}):
            masked = builder.emit_uint(Op.BitwiseAnd, own_bit, builder.constant(lanes))
            self._lane_tests[lanes] = builder.emit_bool(Op.INotEqual, masked, builder.constant(0))

    def _exactly(self, load: LaneLoad, type_: int) -> int:
        """Load elements whose distances from a uniform index are known."""

        def clamped_pointer() -> int:
            first = self._first_lane_of(load, load.span.start)
            return self._pointer(load, self._extreme(GlslStd450.UMin, first, self._last_of(load)))

        pointer = self._once((load.variable, load.position.terms), clamped_pointer)
        return self._by_lane(type_, pointer, [x - load.span.start for x in load.position.offsets])

    def _through_windows(self, load: LaneLoad, type_: int) -> int:
        """Load whole runs of elements from lane 0's on, and let each lane pick its own."""
        builder, lanes, zero = self._builder, self._found.lanes, self._builder.constant(0)
        first = self._extreme(
            GlslStd450.SMax, self._first_lane_of(load, load.position.offsets[0]), zero
        )
        first = self._extreme(GlslStd450.UMin, first, self._last_of(load))
        pointer, place = (
            self._pointer(load, first),
            builder.emit_uint(Op.ISub, load.index_id, first),
        )
        source = builder.emit_uint(Op.BitwiseAnd, place, builder.constant(lanes - 1))
        value = 0
        for start in load.span[::lanes]:
            run = self._by_lane(type_, pointer, range(start, start + lanes))
            picked = self._shuffled(type_, run, source)
            is_earlier = start and builder.emit_bool(Op.ULessThan, place, builder.constant(start))
            value = builder.emit(Op.Select, type_, is_earlier, value, picked) if start else picked
        if not load.may_be_outside:
            return value
        is_inside = builder.emit_bool(Op.ULessThan, place, builder.constant(len(load.span)))
        null = builder.declare(Op.ConstantNull, type_)
        return builder.emit(Op.Select, type_, is_inside, value, null)

    def _shuffled(self, type_: int, value: int, source: int) -> int:
        """Return another lane's value. Only in 32 bits is that one instruction."""
        builder, kind = self._builder, self._module.define(type_)
        scope = builder.constant(Scope.Subgroup)
        if kind.width >= 32:
            return builder.emit(Op.GroupNonUniformShuffle, type_, scope, value, source)
        narrow = builder.declare(Op.TypeInt, kind.width, 0)
        builder.require(Capability.Int16 if kind.width == 16 else Capability.Int8)
        word = builder.emit_uint(Op.UConvert, builder.emit(Op.Bitcast, narrow, value))
        word = builder.emit_uint(Op.GroupNonUniformShuffle, scope, word, source)
        return builder.emit(Op.Bitcast, type_, builder.emit(Op.UConvert, narrow, word))

    def _by_lane(self, type_: int, pointer: int, offsets: Sequence[int]) -> int:
        """Return, in each lane, the element at its own one of these distances from a pointer."""
        builder, kind = self._builder, self._module.define(type_)
        scalar = self._module.define(kind.component_type) if kind.opcode == Op.TypeVector else kind
        element = builder.declare(Op.TypePointer, StorageClass.PhysicalStorageBuffer, type_)
        value, member = 0, builder.constant(0)
        for offset, lanes in _lanes_by_offset(offsets).items():
            place = builder.emit(Op.AccessChain, element, pointer, member, builder.constant(offset))
            own = builder.emit(Op.Load, type_, place, MemoryAccess.Aligned, scalar.width // 8)
            test = self._lane_tests[lanes]
            value = builder.emit(Op.Select, type_, test, own, value) if value else own
        return value

    def _first_lane_of(self, load: LaneLoad, constant: int) -> int:
        """Return the sum of a constant and of a load's terms, as they are in lane 0."""
        total = self._sum_of(self._in_order(load.position.terms))
        return self._builder.emit_uint(Op.IAdd, total, self._builder.constant(constant))

    def _in_order(self, terms: Terms) -> Terms:
        """Return terms in the order of their definitions."""
        return tuple(sorted(terms, key=lambda term: self._found.places[term[0]]))

    def _sum_of(self, terms: Terms) -> int:
        """Return the sum of some terms in lane 0. It is emitted in the block of the last one."""
        builder, zero = self._builder, self._builder.constant(0)
        if terms and terms not in self._sums:
            value, factor = terms[-1]
            if value in self._found.reaches:
                scope = builder.constant(Scope.Subgroup)
                value = builder.emit_uint(Op.GroupNonUniformBroadcast, scope, value, zero)
            product = builder.emit_uint(Op.IMul, value, builder.constant(factor))
            self._sums[terms] = builder.emit_uint(Op.IAdd, self._sum_of(terms[:-1]), product)
        return self._sums.get(terms, zero)

    def _last_of(self, load: LaneLoad) -> int:
        """Return the last index at which a load's span can start."""
        length = self._buffers[load.variable].length
        return self._builder.emit_uint(Op.ISub, length, self._builder.constant(len(load.span)))

    def _pointer(self, load: LaneLoad, first: int) -> int:
        """Return a pointer to a buffer's block, moved so that its array starts at an index."""
        builder, buffer, long = self._builder, self._buffers[load.variable], self._long
        stride = builder.declare(Op.Constant, long, buffer.stride, 0)
        distance = builder.emit(Op.IMul, long, builder.emit(Op.UConvert, long, first), stride)
        pointer = builder.declare(Op.TypePointer, StorageClass.PhysicalStorageBuffer, buffer.block)
        address = builder.emit(Op.IAdd, long, buffer.address, distance)
        return builder.emit(Op.ConvertUToPtr, pointer, address)

    def _extreme(self, which: int, a: int, b: int) -> int:
        return self._builder.emit_uint(Op.ExtInst, self._glsl, which, a, b)

    def _once(self, key: object, emit: Callable[[], int]) -> int:
        if key not in self._in_block:
            self._in_block[key] = emit()
        return self._in_block[key]


def _lanes_by_offset(offsets: Sequence[int]) -> dict[int, int]:
    """Return the lanes that have each offset, as bits."""
    lanes: dict[int, int] = {}
    for lane, offset in enumerate(offsets):
        lanes[offset] = lanes.get(offset, 0) | 1 << lane
    return lanes
