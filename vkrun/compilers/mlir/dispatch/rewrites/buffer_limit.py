"""Splitting a linalg op that would bind more buffers than a kernel may have.

MLIR's fusion of elementwise ops knows no such limit. Here parts of the body become ops of their
own again, each of which stores one value in a temporary.
"""

from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.ir.affine import AffineDimExpr, AffineMap
from xdsl.rewriter import Rewriter

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch import editing
from vkrun.compilers.mlir.dispatch.linalg import nests
from vkrun.compilers.mlir.dispatch.linalg.nests import Nest, NestAccess

_PURE = "arith.", "math.", "index.", "linalg.index", "memref.load", "memref.dim"


def fit(op: Operation, most_buffers: int) -> None:
    """Move parts of a `linalg.generic` in front of it, until it has no more buffers than this."""
    while len(_buffers_of(nest := nests.nest_of(op))) > most_buffers:
        sources = _sources(nest)
        fitting = [
            value
            for value, buffers in sources.items()
            if _can_be_stored(value) and 1 < len(buffers) < most_buffers
        ]
        if not fitting or 2 * len(nest.outputs) > most_buffers:
            return  # If the device cannot bind them all, it refuses the kernel.
        # Of the values that need the most buffers, the last leaves the least work behind.
        _store_apart(nest, max(reversed(fitting), key=lambda value: len(sources[value])))


def _buffers_of(nest: Nest) -> set[SSAValue]:
    return {root for root, _, _ in nest.touched}


def _sources(nest: Nest) -> dict[SSAValue, set[SSAValue]]:
    """Return the buffers that go into each value of the body that can be computed beforehand."""
    body = ir.body_of(nest.op)
    if any(writes and not access for _, access, writes in nest.touched):
        return {}
    # A reduction's output changes from one step to the next.
    known = nest.inputs if nest.reduced else nest.accesses
    found: dict[SSAValue, set[SSAValue]] = {
        x: _buffer_in(access.value) for x, access in zip(body.args, known, strict=False)
    }
    for op in body.ops:
        inner = [x for x in op.operands if nest.op.is_ancestor(x.owner)]
        if ir.name_of(op).startswith(_PURE) and all(x in found for x in inner):
            buffers = set().union(*(found.get(x) or _buffer_in(x) for x in op.operands))
            found |= dict.fromkeys(op.results, buffers)
    return found


def _buffer_in(value: SSAValue) -> set[SSAValue]:
    return {value} if ir.is_memref(value) else set()


def _can_be_stored(value: SSAValue) -> bool:
    """Return whether a temporary can hold a value. It would keep only 32 bits of an index."""
    is_number = ir.spelled(value.type) == ir.element_of(value.type) != "index"
    return is_number and isinstance(value, OpResult) and bool(value.first_use)


def _store_apart(nest: Nest, value: SSAValue) -> None:
    """Compute the value in an op in front of the nest, and have the nest read it from memory."""
    op, body = nest.op, ir.body_of(nest.op)
    needed, steps = {value}, list[Operation]()
    for step in reversed(body.ops):
        if not needed.isdisjoint(step.results):
            needed.update(step.operands)
            steps.insert(0, step)
    inputs = {x: access for x, access in zip(body.args, nest.accesses, strict=True) if x in needed}
    indices = [step for step in steps if ir.name_of(step) == "linalg.index"]
    used = {loop for access in inputs.values() for loop in access.used_loops}
    loops = sorted(used.union(ir.get(step, "dim") for step in indices))
    sizes = [
        ir.size_before(op, *nest.places[n][0]) if (size := nest.extents[n]) is None else size
        for n in loops
    ]
    temporary = ir.allocate_before(op, value.type, sizes)

    block = Block(arg_types=[*(x.type for x in inputs), value.type])
    copies: dict[SSAValue, SSAValue] = dict(zip(inputs, block.args, strict=False))
    for step in steps:
        block.add_op(copy := step.clone(copies))
        copy.location = step.location
        if step in indices:
            copy.properties["dim"] = ir.attribute(f"{loops.index(ir.get(step, 'dim'))} : i64")
    block.add_op(ir.create("linalg.yield", [copies[value]], location=op.location))
    dimensions = range(len(nest.extents))
    renumbered = [AffineDimExpr(loops.index(n) if n in loops else 0) for n in dimensions]
    reads = [
        NestAccess(x.value, x.map.replace_dims_and_symbols(renumbered, (), len(loops), 0), True)
        for x in inputs.values()
    ]
    ir.insert_before(op, part := ir.create("linalg.generic", blocks=[block]))
    editing.set_reductions(part, [False] * len(loops))
    editing.set_operands(
        part, reads, [NestAccess(temporary, AffineMap.identity(len(loops)), False)]
    )

    value.replace_all_uses_with(body.insert_arg(value.type, len(nest.inputs)))
    for step in reversed(steps):
        if not any(result.first_use for result in step.results):
            Rewriter.erase_op(step)
    whole = AffineMap(len(dimensions), 0, tuple(map(AffineDimExpr, loops)))
    kept = [*nest.inputs, NestAccess(temporary, whole, True)]
    for argument, access in inputs.items():
        if access in kept and not argument.first_use:
            kept.remove(access)
            body.erase_arg(argument)
    editing.set_operands(op, kept, [*nest.outputs])
