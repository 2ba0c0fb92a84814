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
from vkrun.compilers.mlir.passes.bufferization import tensors


def through_memory(module: Operation) -> None:
    for op in ir.find(module, "scf.for", "scf.while", "scf.if", "scf.index_switch"):
        if ir.name_of(op) == "scf.while":
            _while(op)
        elif any(map(ir.is_tensor, op.results)):
            _for(op) if ir.name_of(op) == "scf.for" else _branch(op)


def _for(loop: Operation) -> None:
    body, slots = ir.body_of(loop), _slots(loop, loop.operands[3:])
    _put(loop, 3, slots)
    _receive(body, 1, slots)
    _put(body.last_op, 0, slots)
    _give(loop, slots)


def _while(loop: Operation) -> None:
    before, after = ir.body_of(loop, 0), ir.body_of(loop, 1)
    entering, leaving = _slots(loop, loop.operands), _slots(loop, loop.results, loop.operands)
    _put(loop, 0, entering)
    _receive(before, 0, entering)
    _put(before.last_op, 1, leaving)
    _receive(after, 0, leaving)
    _put(after.last_op, 0, entering)
    _give(loop, leaving)


def _branch(op: Operation) -> None:
    arms: list[Any] = [ir.body_of(op, number).last_op for number in range(len(op.regions))]
    origins = [destinations.origin_of(value) for end in arms for value in end.operands]
    slots = _slots(op, op.results, [x for x in origins if not op.is_ancestor(x.owner)])
    for end in arms:
        _put(end, 0, slots)
    _give(op, slots)


def _slots(
    place: Operation, values: Sequence[SSAValue], models: Sequence[SSAValue] = ()
) -> dict[int, SSAValue]:
    """Memory for each tensor, by its position. A result takes its dynamic sizes from a model."""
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
    dim = "tensor.dim" if ir.is_tensor(like) else "memref.dim"
    axes = [axis for axis, size in enumerate(ir.shape_of(type_)) if size == ir.DYNAMIC]
    sizes = [ir.value_before(place, dim, [like, ir.index_before(place, x)], "index") for x in axes]
    counts = {"operandSegmentSizes": f"array<i32: {len(sizes)}, 0>"}
    memref = builtin.MemRefType(type_.element_type, type_.shape)
    return ir.value_before(place, "memref.alloc", sizes, memref, counts)


def _put(op: Any, first: int, slots: dict[int, SSAValue]) -> None:
    """Store the tensors among an op's operands from `first` on, and take them from the op."""
    for position, slot in slots.items():
        tensor = op.operands[first + position]
        tensors.assert_same_shape(tensor, slot, assertions.RESIZED, op)
        name = "bufferization.materialize_in_destination"
        ir.insert_before(op, ir.create(name, [tensor, slot], (), {"writable": "unit"}))
    op.operands = [value for n, value in enumerate(op.operands) if n - first not in slots]


def _get(place: Any, slot: SSAValue, like: SSAValue) -> SSAValue:
    """A copy, since the slot is overwritten while the tensor may still be needed."""
    ir.insert_before(place, ir.create("memref.copy", [slot, copy := _allocate(place, slot)]))
    flags = {"restrict": "unit", "writable": "unit"}
    return ir.value_before(place, "bufferization.to_tensor", [copy], like.type, flags)


def _receive(block: Block, first: int, slots: dict[int, SSAValue]) -> None:
    for argument, slot in [
        (block.args[first + position], slot) for position, slot in slots.items()
    ]:
        argument.replace_all_uses_with(_get(block.first_op, slot, argument))
        block.erase_arg(argument)


def _give(op: Operation, slots: dict[int, SSAValue]) -> None:
    ir.drop_results(op, {n: _get(op.next_op, slot, op.results[n]) for n, slot in slots.items()})
