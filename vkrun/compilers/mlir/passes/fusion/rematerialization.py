"""Deciding by cost which tensors are stored, and which are computed again where they are used.

MLIR fuses an elementwise op into its user whenever it has just one, whatever that costs. So an op
that is worth storing gets a second user, and one that is worth repeating gets a copy for each.
"""

import itertools
from collections.abc import Iterator

from xdsl.ir import Operation, OpResult, SSAValue, Use

from vkrun.compilers.mlir import ir

_RESHAPES = "tensor.expand_shape", "tensor.collapse_shape"
_FREE = "linalg.yield", "arith.extf", "arith.extsi", "arith.extui"
_EFFECTS = "cf.assert", "vector.print", "gpu.printf", "func.call"
_MAY_FUSE = "arith.", "math.", "func.call"  # These become elementwise ops later.
_COPY = "vkrun.copy"  # Its number keeps `cse` from merging the copies again.
_MOST_USERS = 4
# Storing an element and loading it again takes about as long as this many additions.
_STORING, _MATH_FUNCTION = 24, 12


def steer(function: Operation) -> None:
    numbers = itertools.count()
    ops = [op for op in ir.find(function, "linalg.generic") if op.results and _is_on_top(op)]
    kept = {each for op in ops for each in _worth_storing(op)}
    for op in reversed(ops):
        if kept.isdisjoint(op.results) and _is_worth_repeating(op, kept):
            for uses in list(_uses_by_op(op.results[0]).values())[1:]:
                _copy_for(op, uses, next(numbers))
    # A reduction can then start in registers, and no two results have to share memory.
    for name in "linalg.generic", "tensor.empty":
        for op in filter(_is_on_top, ir.find(function, name)):
            if name == "tensor.empty" or _is_fill(op):
                for use in [x for x in op.results[0].uses if _is_destination(x, op)]:
                    _copy_for(op, [use], next(numbers))
    for value in kept:
        # It has an effect, so it stays, and bufferisation turns it into one that we pass over.
        user = ir.create("bufferization.dealloc_tensor", [value])
        ir.insert_before(value.owner.next_op, user)  # type: ignore[union-attr]


def _is_on_top(op: Operation) -> bool:
    """Inside a parallel loop or a launch, the user's own schedule decides."""
    parent = op.parent_op()
    if parent is None or ir.name_of(parent) == "func.func":
        return True
    return ir.name_of(parent) in ("scf.for", "scf.if") and _is_on_top(parent)


def _is_elementwise(op: object) -> bool:
    return (
        isinstance(op, Operation)
        and ir.name_of(op) == "linalg.generic"
        and len(op.results) == 1
        and "reduction" not in ir.get(op, "iterator_types")
    )


def _is_fill(op: Operation) -> bool:
    """Broadcasting a bias counts too."""
    return _is_elementwise(op) and not _work_of(op) and not any(_whole_inputs(op))


def _is_destination(use: Use, source: Operation) -> bool:
    user = use.operation
    is_output = ir.name_of(user) == "linalg.generic" and use.index >= len(_inputs(user))
    return is_output and user.parent is source.parent


def _inputs(op: Operation) -> list[SSAValue]:
    return ir.segments(op, op.operands)[0]


def _work_of(op: Operation) -> int:
    names = [*map(ir.name_of, ir.body_of(op).walk())]
    return sum(_MATH_FUNCTION if x.startswith("math.") else x not in _FREE for x in names)


def _is_reread(op: Operation, position: int) -> bool:
    """Whether the op reads some elements of an operand more than once."""
    maps = [ir.dimensions_of(each) for each in ir.get(op, "indexing_maps")]
    moving = {
        loop
        for loops, value in zip(maps, op.operands, strict=True)
        for loop, size in zip(loops, ir.shape_of(value.type), strict=False)
        if size != 1
    }
    return bool(moving - {None, *maps[position]})


def _whole_inputs(op: Operation) -> Iterator[SSAValue]:
    """Those with an element for each step of the loops."""
    inputs = enumerate(_inputs(op))
    return (x for n, x in inputs if ir.is_tensor(x) and not _is_reread(op, n))


def _worth_storing(op: Operation) -> Iterator[SSAValue]:
    if any(ir.name_of(x) in _EFFECTS or any(map(ir.is_memref, x.operands)) for x in op.walk()):
        yield from op.results  # It would stay beside its fused copy.
    for position, value in enumerate(_inputs(op)):
        if ir.is_tensor(value) and _is_reread(op, position):
            yield from _first_with_work(value)


def _first_with_work(value: SSAValue) -> Iterator[SSAValue]:
    """Transposing and widening cost nothing more in the op that reads their result."""
    if isinstance(value, OpResult):
        op = value.op
        if ir.name_of(op) in _RESHAPES:
            yield from _first_with_work(op.operands[0])
        elif _is_elementwise(op) and not _work_of(op):
            yield from (
                x for each in _inputs(op) if ir.is_tensor(each) for x in _first_with_work(each)
            )
        elif _is_elementwise(op) or (op.operands and ir.name_of(op).startswith(_MAY_FUSE)):
            yield value


def _uses_by_op(value: SSAValue) -> dict[Operation, list[Use]]:
    uses: dict[Operation, list[Use]] = {}
    for use in value.uses:
        uses.setdefault(use.operation, []).append(use)
    return uses


def _is_worth_repeating(op: Operation, kept: set[SSAValue]) -> bool:
    """It is if each user then loads one tensor in the place of this one, and adds little work."""
    if not _is_elementwise(op) or not 1 < len(_uses_by_op(op.results[0])) <= _MOST_USERS:
        return False
    for use in op.results[0].uses:
        user = use.operation
        if ir.name_of(user) != "linalg.generic" or user.parent is not op.parent:
            return False
        if use.index >= len(_inputs(user)) or _is_reread(user, use.index):
            return False
    if not _work_of(op) and _widens(op):
        return True
    work = 0
    while (work := work + max(_work_of(op), 1)) <= _STORING:
        match list(dict.fromkeys(_whole_inputs(op))):
            case [source] if source.has_one_use() and source not in kept:
                if not _is_elementwise(source.owner):
                    return not _could_end_a_kernel(source)
                op = source.owner  # type: ignore[assignment]
            case sources:
                return len(sources) <= 1
    return False


def _widens(op: Operation) -> bool:
    """Storing its input takes less memory."""
    return any(ir.name_of(each).startswith("arith.ext") for each in ir.body_of(op).ops)


def _could_end_a_kernel(value: SSAValue) -> bool:
    """The kernel that makes such a value can go on with the op, and store that result instead."""
    name = ir.name_of(value.op) if isinstance(value, OpResult) else ""
    if name in _RESHAPES:
        return _could_end_a_kernel(value.owner.operands[0])  # type: ignore[union-attr]
    return name == "linalg.generic"


def _copy_for(op: Operation, uses: list[Use], number: int) -> None:
    copy = op.clone()
    for old, new in zip(op.walk(), copy.walk(), strict=True):
        new.location = old.location
    copy.attributes[_COPY] = ir.attribute(str(number))
    ir.insert_before(uses[0].operation, copy)
    copy.location = op.location
    for use in uses:
        use.operation.operands[use.index] = copy.results[0]
