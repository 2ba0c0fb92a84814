"""Fusing a pad into the ops that read it.

Bufferisation fills a larger buffer, and then writes into its middle. Here the readers get a view
with a border in its place, so nothing is filled, and a source that exists already is not copied.
"""

from collections.abc import Container

from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import Rewriter

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch import editing
from vkrun.compilers.mlir.dispatch.linalg import fusion, nests
from vkrun.compilers.mlir.dispatch.linalg.nests import Nest


def fuse(block: Block, is_cpu: bool, may_alias: Container[SSAValue]) -> None:
    """Fuse each pad of a static shape in a block. `may_alias` has the memrefs that may overlap."""
    order = {op: number for number, op in enumerate(block.ops)}
    for op in [*order]:
        if ir.name_of(op) == "memref.alloc" and not op.operands:
            _fuse(op, order, is_cpu, may_alias)


def _fuse(
    allocation: Operation, order: dict[Operation, int], is_cpu: bool, may_alias: Container[SSAValue]
) -> None:
    [padded] = allocation.results
    users = {use.operation for use in padded.uses}
    releases = {op for op in users if ir.name_of(op) == "memref.dealloc"}
    if len(users - releases) < 3 or not users <= order.keys():
        return
    fill, middle, *readers = sorted(users - releases, key=order.__getitem__)
    filler = _filler_of(fill)
    if filler is None or fill.operands[-1] is not padded or not _is_a_plain_slice(middle):
        return
    [inside], writers = middle.results, [*editing.users_of(middle.results[0])]
    if not (writers and all(op in order for op in writers)):
        return
    first = min(writers, key=order.__getitem__)
    is_written_first = order[first] < order[readers[0]] and _overwrites(first, inside)
    if not is_written_first or not all(_gains(x, padded, is_cpu) for x in readers):
        return
    source = first.operands[0]
    is_plain_copy = writers == [first] and ir.name_of(first) == "memref.copy"
    if is_plain_copy and _stays(source, first, order) and nests.root_of(source) not in may_alias:
        place, needless = first, [fill, *releases, first]
    else:
        element = ir.attribute(ir.element_of(padded.type))
        source = ir.allocate_before(middle, element, ir.shape_of(inside.type))
        place, needless = middle, [fill, *releases]
    lows, shape = ir.get(middle, "static_offsets"), ir.shape_of(padded.type)
    view = editing.pad_before(place, source, filler, lows, shape)
    for op in needless:
        Rewriter.erase_op(op)
    Rewriter.replace_op(middle, [], [source])
    Rewriter.replace_op(allocation, [], [view])


def _filler_of(op: Operation) -> SSAValue | None:
    """Return the number with which an op fills its result, if it does nothing else."""
    if ir.name_of(op) != "linalg.generic" or len(ir.children_of(op)) != 1:
        return None
    nest, [value, *_] = nests.nest_of(op), ir.terminator_of(op).operands
    if len(nest.outputs) != 1 or not _is_whole(nest):
        return None
    value = dict(zip(ir.body_of(op).args, op.operands, strict=True)).get(value, value)  # type: ignore[call-overload]
    is_number = ir.spelled(value.type) == ir.element_of(value.type) != "index"
    return value if is_number else None


def _is_a_plain_slice(op: Operation) -> bool:
    if ir.name_of(op) != "memref.subview" or len(op.operands) > 1:
        return False
    sizes = ir.get(op, "static_sizes")
    has_every_axis = [*ir.shape_of(op.results[0].type)] == sizes
    return has_every_axis and all(sizes) and {*ir.get(op, "static_strides")} == {1}


def _is_whole(nest: Nest) -> bool:
    """Return whether a nest writes each element of its first output."""
    loops = nest.outputs[0].loops
    return None not in loops and len({*loops}) == len(loops) and 0 not in nest.extents


def _overwrites(op: Operation, memref: SSAValue) -> bool:
    """Return whether an op writes all of a memref, whatever that held."""
    if ir.name_of(op) not in nests.NAMES:
        return False
    nest = nests.nest_of(op)
    uses = [x for root, x, _ in nest.touched if root is nests.root_of(memref)]
    return (
        uses == nest.outputs[:1]
        and uses[0] is not None
        and uses[0].value is memref
        and not uses[0].reads
        and _is_whole(nest)
    )


def _gains(reader: Operation, padded: SSAValue, is_cpu: bool) -> bool:
    """Return whether an op only reads a pad as an operand, and is faster with it fused.

    Each load then takes a test. On a CPU that outweighs a copy if a filter bank shares the input.
    """
    if ir.name_of(reader) != "linalg.generic":
        return False
    [member] = fusion.start(nest := nests.nest_of(reader))
    uses = [(x, writes) for root, x, writes in nest.touched if root is padded]
    return all(
        x and x.value is padded and not writes and (not is_cpu or x.used_loops >= {*member.shared})
        for x, writes in uses
    )


def _stays(source: SSAValue, copy: Operation, order: dict[Operation, int]) -> bool:
    """Return whether nothing changes a memref after it has been copied."""
    root = nests.root_of(source)
    is_a_buffer = isinstance(root.owner, Block) or not root.owner.operands or root.owner in order
    later = (op for op in editing.users_of(root) if order.get(op, len(order)) > order[copy])
    return is_a_buffer and not any(editing.may_write(op, root) for op in later)
