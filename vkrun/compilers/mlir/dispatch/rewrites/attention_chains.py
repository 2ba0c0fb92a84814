"""Finding attention among the linalg ops of a block, however an exporter has spelled it.

That is a product, then any elementwise ops and reductions along its rows, and then a second product
that sums those rows away. Nothing else may read what lies between the two.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xdsl.ir import Block, Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch import editing
from vkrun.compilers.mlir.dispatch.linalg import fusion, nests
from vkrun.compilers.mlir.dispatch.linalg.fusion import Group, GroupMember
from vkrun.compilers.mlir.dispatch.linalg.nests import Nest, NestAccess
from vkrun.compilers.mlir.dispatch.linalg.scores import ScoreOp, Scores
from vkrun.compilers.mlir.dispatch.rewrites.matching import (
    MismatchError,
    require,
    require_can_wait,
    touches_no_memory,
)
from vkrun.compilers.mlir.dispatch.rewrites.score_axes import ScoreAxes, is_a_product
from vkrun.compilers.mlir.target import CompileTarget

# A workgroup takes 16 queries or more. With fewer in all, it is better to split the keys.
_FEWEST_QUERIES, _FEWEST_IN_ALL = 16, 1024
# A head is narrow. With wider operands, as in two linear layers, computing scores twice never pays.
_MOST_COLUMNS, _MOST_TERMS = 128, 256
_MOST_PASSES = 3
_WIDEST_BYTES = 4  # Blocks of wider elements may not fit in workgroup memory.


class Attention(NamedTuple):
    """The second product with the ops that are fused into it, and the ops in front of it."""

    group: Group
    scores: Scores

    @property
    def ops(self) -> list[Operation]:
        return [x.nest.op for x in (*(op.member for op in self.scores.ops), *self.group)]


def find(block: Block, target: CompileTarget) -> Iterator[Attention]:
    """Yield each attention that can run at the place of its last op. No memrefs may overlap."""
    order, taken = {op: number for number, op in enumerate(block.ops)}, set[Operation]()
    generics = (op for op in order if ir.name_of(op) == "linalg.generic" and not target.is_cpu)
    for first in filter(is_a_product, map(nests.nest_of, generics)):
        try:
            require(first.volume(first.reduced) <= _MOST_TERMS)
            chain = ScoreAxes(first, order)
            found = _attention_of(chain, *chain.follow())
            buffers = {x for op in found.ops for x, _, _ in nests.nest_of(op).touched}
            require(len(buffers - {*chain.temporaries}) <= target.max_buffers)
            require(taken.isdisjoint(found.ops) and chain.users() <= {*found.ops})
            require_can_wait(found.ops, order)
        except MismatchError:
            continue
        taken.update(found.ops)
        yield found


def _attention_of(chain: ScoreAxes, product: Nest, weights: NestAccess) -> Attention:
    """Return the attention that ends in a product, if one kernel can compute it and should."""
    group, axes_along = _group_of(product, chain), chain.axes_along(weights)
    [member] = (each for each in group if each.serial)
    # This product must have a loop for each axis of the scores, and sum just one: that of the keys.
    require(len(axes_along) == chain.rank and len(member.serial) == 1)
    require({*member.serial} <= axes_along.keys() <= {*member.shared, *member.serial})
    axis_of = {loop: axis for loop, (axis,) in axes_along.items()}
    space = [axis_of[loop] for loop in (*member.shared, *member.serial) if loop in axis_of]
    [values] = (each for each in product.inputs if each is not weights)
    only_of_queries = _axes_of_queries(chain, key_axis=space[-1])
    rows = [
        x for x in member.shared if axis_of.get(x) in only_of_queries and x not in values.used_loops
    ]
    columns = [loop for loop in member.shared if loop not in axis_of]
    require(columns and values.used_loops >= {*columns})

    require(product.volume(columns) <= _MOST_COLUMNS and product.volume(rows) >= _FEWEST_QUERIES)
    require(product.volume([x for x in member.shared if x in axis_of]) >= _FEWEST_IN_ALL)
    require(all(x.element_bytes <= _WIDEST_BYTES for x in (*product.inputs, *chain.first.inputs)))

    dimensions = (tuple(map(member.shared.index, each)) for each in (rows, columns))
    scores = Scores(_score_ops(chain, space), *dimensions)
    last_pass = scores.results[nests.root_of(weights.value)].first_pass
    require(all(op.first_pass <= last_pass < _MOST_PASSES for op in scores.ops if op.has_keys))
    axes = {n: axis_of[loop] for n, loop in enumerate(member.shared) if loop in axis_of}
    _require_own_queries(chain, group, weights, axes)
    return Attention(group, scores)


def _axes_of_queries(chain: ScoreAxes, key_axis: int) -> set[int]:
    """Return the axes of the scores that the queries have, and the keys do not."""
    loops = chain.ops[chain.first.op].items()
    operands = (
        {axis for loop, (axis,) in loops if loop in x.used_loops} for x in chain.first.inputs
    )
    queries, keys = sorted(operands, key=lambda axes: key_axis in axes)
    require(key_axis in keys - queries)
    return queries - keys


def _group_of(product: Nest, chain: ScoreAxes) -> Group:
    """Return the product with the fill of its result, and the ops that directly follow."""
    group = fusion.start(product)
    with contextlib.suppress(MismatchError):  # It may add to what some other op has left.
        filled = fusion.start(chain.fill_before(product.op, product.outputs[0]))
        group = [*filled, member] if (member := fusion.join(filled, product)) else group
    op = product.op.next_op
    while op and (ir.name_of(op) == "linalg.generic" or touches_no_memory(op)):
        if ir.name_of(op) == "linalg.generic":
            member = fusion.join(group, nest := nests.nest_of(op))
            if not (member and nest.vectorises) or member.serial:
                break
            group.append(member)
        op = op.next_op
    return group


def _score_ops(chain: ScoreAxes, space: Sequence[int]) -> list[ScoreOp]:
    """Return the ops of a chain, each of which must be elementwise or reduce the keys."""
    ops, (*of_queries, key) = list[ScoreOp](), space
    for op in sorted(chain.ops, key=chain.order.__getitem__):
        nest, along, known = nests.nest_of(op), chain.ops[op], Scores(ops, (), ()).results
        shared = sorted(along, key=lambda loop: space.index(along[loop][0]))
        axes = [[*map(space.index, along[loop])] for loop in shared]
        has_keys = (key,) in along.values()
        require(
            sum(map(len, axes)) == len(of_queries) + has_keys
            and (has_keys or key not in chain.axes_of(op))
        )
        read = {root for root, x, _ in nest.touched if x and x.reads and root in chain.temporaries}
        require(known.keys() >= read)
        own = ScoreOp(GroupMember(nest, shared), axes, has_keys, {x: known[x] for x in read})
        require(nest.reduced.isdisjoint(shared[: len(shared) - own.reduces]))
        kept = chain.axes_of(op) - {key} if own.reduces else chain.axes_of(op)
        require(all({*chain.temporaries[x]} == kept for x in own.outputs))
        require(len({*own.outputs}) == len(own.outputs))
        if own.reduces:  # Its first value must be there before any pass.
            starts = map(own.sources.get, own.outputs)
            require(nest.combiners and all(x and not x.sources for x in starts))
        ops.append(own)
    return ops


def _require_own_queries(
    chain: ScoreAxes, group: Group, weights: NestAccess, axes: dict[int, int]
) -> None:
    """Refuse a group in which a workgroup could need or disturb what another one computes."""
    inputs = {root for op in chain.ops for root, _, _ in nests.nest_of(op).touched}
    is_after = False
    for member in group:
        for root, access, writes in member.nest.touched:
            require(not (writes and root in inputs))
            if root in chain.temporaries and access is not weights:
                require(is_after and access and editing.reshaped(access.value) is root)
                assert access
                own = [axes.get(x) if isinstance(x, int) else None for x in member.indexing(access)]
                require(own == [*chain.temporaries[root]])
        is_after |= bool(member.serial)
