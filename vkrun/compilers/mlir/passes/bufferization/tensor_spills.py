"""Control flow on tensors, rewritten to carry them in memory that is allocated in front of it.

It copies more than bufferisation would, but it always succeeds, and it leaves no memref that is
chosen at run time.
"""

from collections.abc import Sequence
from typing import Any

from xdsl.dialects import builtin
from xdsl.ir import Block, Operation, SSAValue

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.analysis import destinations
from vkrun.compilers.mlir.ir import assertions
from vkrun.compilers.mlir.passes.manager import CompilationUnit


def spill(unit: CompilationUnit) -> None:
    """Give each tensor that a loop or a branch carries a slot in memory, and copy it in and out."""
    for op in ir.find(unit.module, *ir.CONTROL_FLOW):
        if ir.name_of(op) == "scf.while":
            _spill_while(op)
        elif any(map(ir.is_tensor, op.results)):
            _spill_for(op) if ir.name_of(op) == "scf.for" else _spill_branch(op)


def _spill_for(loop: Operation) -> None:
    body, slots = ir.body_of(loop), _slots(loop, loop.operands[3:])
    _store_operands(loop, 3, slots)
    _load_arguments(body, 1, slots)
    _store_operands(body.last_op, 0, slots)
    _load_results(loop, slots)


def _spill_while(loop: Operation) -> None:
    before, after = ir.body_of(loop, 0), ir.body_of(loop, 1)
    entering, leaving = _slots(loop, loop.operands), _slots(loop, loop.results, loop.operands)
    _store_operands(loop, 0, entering)
    _load_arguments(before, 0, entering)
    _store_operands(before.last_op, 1, leaving)
    _load_arguments(after, 0, leaving)
    _store_operands(after.last_op, 0, entering)
    _load_results(loop, leaving)


def _spill_branch(op: Operation) -> None:
    arms = [ir.terminator_of(op, number) for number in range(len(op.regions))]
    origins = [destinations.origin_of(value) for end in arms for value in end.operands]
    slots = _slots(op, op.results, [x for x in origins if not op.is_ancestor(x.owner)])
    for end in arms:
        _store_operands(end, 0, slots)
    _load_results(op, slots)


def _slots(
    place: Operation, values: Sequence[SSAValue], models: Sequence[SSAValue] = ()
) -> dict[int, SSAValue]:
    """Allocate a slot for each tensor, by position. A result has the dynamic sizes of a model."""
    slots = {}
    for position, value in enumerate(values):
        if ir.is_tensor(value):
            model = value
            if value.owner is place and ir.DYNAMIC in ir.shape_of(value.type):
                alike = [x for x in (*models[position:], *models) if x.type == value.type]
                if not alike:
                    raise ir.refusal(place, f"the size of its {value.type} is not known before it")
                model = alike[0]
            slots[position] = _allocate(place, model)
    return slots


def _allocate(place: Operation, like: SSAValue) -> SSAValue:
    type_: Any = like.type
    axes = [axis for axis, size in enumerate(ir.shape_of(type_)) if size == ir.DYNAMIC]
    sizes = [ir.size_before(place, like, x) for x in axes]
    counts = {"operandSegmentSizes": f"array<i32: {len(sizes)}, 0>"}
    memref = builtin.MemRefType(type_.element_type, type_.shape)
    return ir.value_before(place, "memref.alloc", sizes, memref, counts)


def _store_operands(op: Any, first: int, slots: dict[int, SSAValue]) -> None:
    """Store the tensors among an op's operands from `first` on, and take them from the op."""
    for position, slot in slots.items():
        tensor = op.operands[first + position]
        assertions.assert_same_shape(op, tensor, slot, assertions.RESIZED)
        name = "bufferization.materialize_in_destination"
        ir.insert_before(op, ir.create(name, [tensor, slot], (), {"writable": "unit"}))
    op.operands = [value for n, value in enumerate(op.operands) if n - first not in slots]


def _load(place: Any, slot: SSAValue, like: SSAValue) -> SSAValue:
    """Return a slot's contents as a copy, since it is overwritten while they may be needed."""
    ir.insert_before(place, ir.create("memref.copy", [slot, copy := _allocate(place, slot)]))
    flags = {"restrict": "unit", "writable": "unit"}
    return ir.value_before(place, "bufferization.to_tensor", [copy], like.type, flags)


def _load_arguments(block: Block, first: int, slots: dict[int, SSAValue]) -> None:
    for argument, slot in [
        (block.args[first + position], slot) for position, slot in slots.items()
    ]:
        argument.replace_all_uses_with(_load(block.first_op, slot, argument))
        block.erase_arg(argument)


def _load_results(op: Operation, slots: dict[int, SSAValue]) -> None:
    ir.drop_results(op, {n: _load(op.next_op, slot, op.results[n]) for n, slot in slots.items()})
