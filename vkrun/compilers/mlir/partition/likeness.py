"""Telling when two groups of nests make the same kernel, as the layers of a model do."""

from collections.abc import Mapping, Sequence

from xdsl.ir import Block, Operation, OpResult, SSAValue

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.ops import slices
from vkrun.compilers.mlir.dispatch.linalg import fusion
from vkrun.compilers.mlir.dispatch.linalg.fusion import GroupMember
from vkrun.compilers.mlir.partition.captures import Root

_NAME_THEIR_LINE = "cf.assert", "func.call", "memref.subview"


class Likeness:
    """All that the code of a group depends on, with its buffers numbered as they first appear."""

    def __init__(self, group: Sequence[GroupMember], roots: Mapping[SSAValue, Root]) -> None:
        self._roots = roots
        self._numbers: dict[SSAValue, int] = {}
        self._facts: list[object] = []
        self.buffers: list[SSAValue] = []
        reread = fusion.overwritten_after_reading(group)
        for nest, shared in group:
            self._add_op(nest.op)
            self._facts.append(tuple(shared))
            self._facts += (
                (fusion.is_private(group, x.base), x.base in reread) for x in nest.outputs
            )
        self.key = tuple(self._facts)

    def _add_op(self, op: Operation) -> None:
        for value in op.operands:
            self._add_value(value)
        name = ir.name_of(op)
        # Each annotation has its dialect in its name, and changes no code.
        settings = {key: x for key, x in op.attributes.items() if "." not in key} | op.properties
        self._facts += name, *((key, ir.spelled(x)) for key, x in sorted(settings.items()))
        may_fail = name in _NAME_THEIR_LINE and not ir.get(op, slices.CHECKED)
        self._facts.append(ir.line_of(op) * may_fail)
        for region in op.regions:
            for block in region.blocks:
                self._add_block(block)
            self._facts.append(None)
        self._define(op.results)

    def _add_block(self, block: Block) -> None:
        self._define(block.args)
        for op in block.ops:
            self._add_op(op)

    def _add_value(self, value: SSAValue) -> None:
        if value not in self._numbers:
            if root := self._roots.get(value):
                self._facts += tuple(root.values), root.buffer is None, root.is_wide
                self.buffers += [value] * (root.buffer is not None)
                self._define([value])
            elif isinstance(value, OpResult):
                self._add_op(value.op)
            else:
                self._facts.append(value)
                self._define([value])
        self._facts.append(self._numbers[value])

    def _define(self, values: Sequence[SSAValue]) -> None:
        for value in values:
            self._numbers[value] = len(self._numbers)
            self._facts.append(ir.spelled(value.type))
