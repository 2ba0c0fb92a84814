"""The few clean-ups that bufferised code needs. MLIR 22's `canonicalize` has wrong ones too."""

from typing import Any

from xdsl.ir import Operation, OpResult, SSAValue
from xdsl.rewriter import Rewriter

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.passes.manager import CompilationUnit

_PURE = "memref.subview", "memref.dim", "arith.constant"


def simplify(unit: CompilationUnit) -> None:
    simplify_function(unit.entry_point())


def simplify_function(function: Operation) -> None:
    """Remove needless casts, carried values, copies and assertions.

    The types of views may then disagree with their sources. So the result is only for our own code
    generator, which reads no layout from those types.
    """
    while _drop_casts(function) | any(
        [*map(_forward, reversed(ir.find(function, *ir.CONTROL_FLOW)))]
    ):
        pass
    for op in ir.find(function, "memref.copy"):
        if _are_same(*op.operands):
            Rewriter.erase_op(op)
    for op in ir.find(function, "cf.assert"):
        if _always_holds(op.operands[0]):
            Rewriter.erase_op(op)


def _drop_casts(function: Operation) -> bool:
    """Remove the casts that make no size static, and return whether there were any."""
    needless = [
        op
        for op in ir.find(function, "memref.cast")
        if all(
            new in (old, ir.DYNAMIC)
            for old, new in zip(
                *(ir.shape_of(x.type) for x in (*op.operands, *op.results)), strict=False
            )
        )
        and all(map(ir.is_memref, (*op.operands, *op.results)))
    ]
    for op in needless:
        Rewriter.replace_op(op, [], op.operands)
    return bool(needless)


def _forward(op: Operation) -> bool:
    """Use one value directly, if a loop yields it unchanged or each arm of a branch gives it.

    Return whether there was such a value.
    """
    ends: list[Any] = [block.last_op for region in op.regions for block in region.blocks]
    if ir.name_of(op) == "scf.while":
        return _forward_through_while(op, *ends)
    for position in range(len(op.results)):
        given = [end.operands[position] for end in ends]
        if ir.name_of(op) == "scf.for":
            value, argument = op.operands[3 + position], ir.body_of(op).args[1 + position]
            if given[0] is not argument and given[0] is not value:
                continue
            _drop_operand(op, 3 + position)
            _drop_argument(argument, value)
        elif any(each is not given[0] for each in given):
            continue
        else:
            value = given[0]
        for end in ends:
            _drop_operand(end, position)
        ir.drop_results(op, {position: value})
        return True
    return False


def _forward_through_while(loop: Operation, condition: Operation, end: Operation) -> bool:
    before, after = ir.body_of(loop, 0), ir.body_of(loop, 1)
    for position, value in enumerate(condition.operands[1:]):
        if not loop.is_ancestor(value.owner):
            _drop_operand(condition, 1 + position)
            _drop_argument(after.args[position], value)
            ir.drop_results(loop, {position: value})
            return True
    for position, (argument, value) in enumerate(zip(before.args, loop.operands, strict=True)):
        passed = zip(condition.operands[1:], after.args, strict=True)
        if end.operands[position] in [value, *(new for old, new in passed if old is argument)]:
            _drop_operand(loop, position)
            _drop_operand(end, position)
            _drop_argument(argument, value)
            return True
    return False


def _drop_operand(op: Operation, position: int) -> None:
    op.operands = [value for number, value in enumerate(op.operands) if number != position]


def _drop_argument(argument: Any, value: SSAValue) -> None:
    argument.replace_all_uses_with(value)
    argument.block.erase_arg(argument)


def _are_same(*values: SSAValue) -> bool:
    """Return whether two values are one, or come from equal ops that read no memory."""
    waiting, seen = {values}, set[tuple[SSAValue, ...]]()
    while waiting:
        a, b = pair = waiting.pop()
        if a is b or pair in seen:
            continue
        if not (isinstance(a, OpResult) and isinstance(b, OpResult) and ir.name_of(a.op) in _PURE):
            return False
        if (ir.name_of(a.op), a.op.properties) != (ir.name_of(b.op), b.op.properties):
            return False
        seen.add(pair)
        waiting.update(zip(a.op.operands, b.op.operands, strict=False))
    return True


def _always_holds(condition: SSAValue) -> bool:
    if not isinstance(condition, OpResult):
        return False
    op, name = condition.op, ir.name_of(condition.op)
    if name == "arith.cmpi" and ir.INTEGER_PREDICATES[ir.get(op, "predicate")] == "eq":
        return _are_same(*op.operands)
    return name == "arith.constant" and bool(ir.get(op, "value"))
