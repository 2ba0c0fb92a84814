"""The ops that make one operand of a product from another product, as attention's softmax does.

Each lies in the space of the queries, or in that of the queries and the keys. A kernel computes
them for one block of keys after another, so a reduction along the keys takes a pass over those.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.ir import Operation, OpResult, SSAValue

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch.linalg.fusion import GroupMember
from vkrun.compilers.mlir.dispatch.linalg.nests import root_of

_MAXIMA = ["arith.maximumf"], ["arith.maxnumf"]


@dataclass(frozen=True, eq=False)
class ScoreOp:
    """One such op. The loop over the keys, if it has one, is the last of its space."""

    member: GroupMember
    # For each dimension of its space, those of the scores' space that it merges.
    axes: Sequence[Sequence[int]]
    has_keys: bool
    sources: Mapping[SSAValue, "ScoreOp"]  # For each temporary that it reads, the last writer.

    @property
    def outputs(self) -> list[SSAValue]:
        """The temporaries that it writes."""
        return [root_of(each.value) for each in self.member.nest.outputs]

    @property
    def reduces(self) -> bool:
        """Whether it reduces the keys."""
        return self.has_keys and self.member.shared[-1] in self.member.nest.reduced

    @functools.cached_property
    def first_pass(self) -> int:
        """The first pass over the keys in which all its operands are known."""
        if self.maximum:
            return self.maximum.first_pass
        return max((x.first_pass + x.reduces for x in self.sources.values()), default=0)

    @functools.cached_property
    def maximum(self) -> "ScoreOp | None":
        """If it sums `exp(x - max(x))`, the op that finds that maximum. They can share a pass."""
        nest = self.member.nest
        if not (self.reduces and nest.combiners == ["arith.addf"]):
            return None
        if ir.element_of(nest.outputs[0].value.type) != "f32":
            return None
        terms = _Terms()
        match terms.spelling(terms.of_a_reduction(self), depth=2):
            case ("math.exp", ("arith.subf", int(score), int(subtrahend))):
                match terms.parts[subtrahend]:
                    case ("total", ScoreOp() as op, _) if op.member.nest.combiners in _MAXIMA:
                        return op if terms.of_a_reduction(op) == score else None
        return None


class Scores(NamedTuple):
    """All the ops in front of one product."""

    ops: Sequence[ScoreOp]  # In their order.
    queries: tuple[int, ...]  # The dimensions of the product's space that no key or value has.
    columns: tuple[int, ...]  # Those that only the values have. The ops' space lacks them.

    @property
    def results(self) -> dict[SSAValue, ScoreOp]:
        """The last writer of each temporary."""
        return {temporary: op for op in self.ops for temporary in op.outputs}

    @property
    def product(self) -> ScoreOp:
        """The op that multiplies the queries and the keys."""
        return next(op for op in self.ops if op.member.serial)


class _Terms:
    """Numbers the values of some ops' bodies. Those that are computed alike get the same number."""

    def __init__(self) -> None:
        self.parts: list[tuple[object, ...]] = []  # For each number, an op and its operands.
        self._numbers: dict[tuple[object, ...], int] = {}
        self._values: dict[SSAValue, int] = {}

    def of_a_reduction(self, op: ScoreOp) -> int:
        """Return the number of what a reduction with one result folds into that."""
        body = op.member.nest.body
        [total] = ir.terminator_of(op.member.nest.op).operands
        assert body and isinstance(total, OpResult)
        return self._of(op, next(x for x in total.op.operands if x is not body.args[-1]))

    def spelling(self, number: int, depth: int) -> object:
        """Return the ops behind a number as nested tuples, with numbers from some depth on."""
        name, _, *operands = self.parts[number]
        if not (depth and operands and all(isinstance(each, int) for each in operands)):
            return number
        return name, *(self.spelling(each, depth - 1) for each in operands)  # type: ignore[arg-type]

    def _of(self, op: ScoreOp, value: SSAValue) -> int:
        if value not in self._values:
            self._values[value] = self._find(op, value)
        return self._values[value]

    def _find(self, op: ScoreOp, value: SSAValue) -> int:
        nest = op.member.nest
        if not nest.op.is_ancestor(value.owner):
            return self._number("outside", value)
        if isinstance(value, OpResult):
            return self._of_a_result(op, value.op, value.index)
        assert nest.body
        access = nest.accesses[nest.body.args.index(value)]
        if (source := op.sources.get(root := root_of(access.value))) is None:
            indexing = op.member.indexing(access)
            if "serial" in indexing:
                return self._number("element", value)
            axes = (tuple(op.axes[x]) if isinstance(x, int) else x for x in indexing)
            return self._number("element", (access.base, *axes))
        own = source.member.nest
        if source.reduces or source.member.serial or not own.body:
            return self._number("total", source, root)
        return self._of(source, ir.terminator_of(own.op).operands[source.outputs.index(root)])

    def _of_a_result(self, op: ScoreOp, inner: Operation, position: int) -> int:
        if (name := ir.name_of(inner)) == "linalg.index":
            shared, loop = op.member.shared, ir.get(inner, "dim")
            return self._number(
                name, tuple(op.axes[shared.index(loop)]) if loop in shared else None
            )
        settings = sorted({**inner.attributes, **inner.properties}.items())
        details = position, *map(ir.spelled, (*inner.result_types, *(x for _, x in settings)))
        return self._number(name, details, *(self._of(op, each) for each in inner.operands))

    def _number(self, *parts: object) -> int:
        if parts not in self._numbers:
            self._numbers[parts] = len(self.parts)
            self.parts.append(parts)
        return self._numbers[parts]
