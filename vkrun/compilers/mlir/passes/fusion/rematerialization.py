"""Deciding by cost which tensors are stored, and which are computed again where they are used.

MLIR fuses an elementwise op into its user whenever it has just one, whatever that costs. So an op
that is worth storing gets a second user, and one that is worth repeating gets a copy for each.
"""

import itertools
from collections.abc import Iterator

from xdsl.ir import Operation, OpResult, SSAValue, Use

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.passes.manager import CompilationUnit

_RESHAPES = "tensor.expand_shape", "tensor.collapse_shape"
_FREE = "linalg.yield", "arith.extf", "arith.extsi", "arith.extui"
_EFFECTS = "cf.assert", "vector.print", "gpu.printf", "func.call"
_MAY_FUSE = "arith.", "math.", "func.call"  # These become elementwise ops later.
_COPY = "vkrun.copy"  # Its number keeps `cse` from merging the copies again.
_MOST_USERS = 4
# Storing an element and loading it again takes about as long as this many additions.
_STORE_COST, _MATH_COST = 24, 12


def store_or_recompute(unit: CompilationUnit) -> None:
    """Copy the ops that are worth recomputing, and keep those worth storing from fusion."""
    for function in ir.find(unit.module, "func.func"):
        _decide_in(function)


def _decide_in(function: Operation) -> None:
    numbers = itertools.count()
    ops = [op for op in ir.find(function, "linalg.generic") if op.results and is_unscheduled(op)]
    stored = _worth_storing(ops)
    for op in reversed(ops):
        if stored.isdisjoint(op.results) and _is_worth_recomputing(op, stored):
            for uses in list(_uses_by_op(op.results[0]).values())[1:]:
                _copy_for(op, uses, next(numbers))
    # A reduction can then start in registers, and no two results have to share memory.
    for name in "linalg.generic", "tensor.empty":
        for op in filter(is_unscheduled, ir.find(function, name)):
            if name == "tensor.empty" or _is_fill(op):
                for use in [x for x in op.results[0].uses if _is_destination(x, op)]:
                    _copy_for(op, [use], next(numbers))
    for value in stored:
        # It has an effect, so it stays, and bufferisation turns it into one that we pass over.
        user = ir.create("bufferization.dealloc_tensor", [value])
        ir.insert_before(value.owner.next_op, user)  # type: ignore[union-attr]


def is_unscheduled(op: Operation) -> bool:
    """Return whether an op is in no parallel loop or launch, where the user's schedule decides."""
    parent = op.parent_op()
    if parent is None or ir.name_of(parent) == "func.func":
        return True
    return ir.name_of(parent) in ("scf.for", "scf.if") and is_unscheduled(parent)


def _is_elementwise(op: object) -> bool:
    return (
        isinstance(op, Operation)
        and ir.name_of(op) == "linalg.generic"
        and len(op.results) == 1
        and "reduction" not in ir.get(op, "iterator_types")
    )


def _is_fill(op: Operation) -> bool:
    """Return whether an op only fills its result, with a scalar or with a broadcast bias."""
    return _is_elementwise(op) and not _work_of(op) and not any(_whole_inputs(op))


def _is_destination(use: Use, source: Operation) -> bool:
    user = use.operation
    is_output = ir.name_of(user) == "linalg.generic" and use.index >= len(_inputs(user))
    return is_output and user.parent is source.parent


def _inputs(op: Operation) -> list[SSAValue]:
    return ir.segments(op, op.operands)[0]


def _work_of(op: Operation) -> int:
    """Return the cost of an op's body, counted in additions."""
    names = [*map(ir.name_of, ir.body_of(op).walk())]
    return sum(_MATH_COST if x.startswith("math.") else x not in _FREE for x in names)


def _is_reread(op: Operation, position: int) -> bool:
    """Return whether the op reads some elements of an operand more than once."""
    maps = [ir.dimensions_of(each) for each in ir.get(op, "indexing_maps")]
    moving = {
        loop
        for loops, value in zip(maps, op.operands, strict=True)
        for loop, size in zip(loops, ir.shape_of(value.type), strict=False)
        if size != 1
    }
    return bool(moving - {None, *maps[position]})


def _whole_inputs(op: Operation) -> Iterator[SSAValue]:
    """Return the inputs that have an element for each step of the loops."""
    inputs = enumerate(_inputs(op))
    return (x for n, x in inputs if ir.is_tensor(x) and not _is_reread(op, n))


def _worth_storing(ops: list[Operation]) -> set[SSAValue]:
    """Return the tensors that have side effects, or that take work and are read more than once."""
    stored, reread = set[SSAValue](), list[SSAValue]()
    for op in ops:
        if any(ir.name_of(x) in _EFFECTS or any(map(ir.is_memref, x.operands)) for x in op.walk()):
            stored.update(op.results)  # The op would stay beside its fused copy.
        reread += (x for n, x in enumerate(_inputs(op)) if ir.is_tensor(x) and _is_reread(op, n))
    seen = set[SSAValue]()
    while reread:  # Reshaping, transposing and widening cost their reader nothing: look past them.
        if (value := reread.pop()) in seen or not isinstance(value, OpResult):
            continue
        seen.add(value)
        op = value.op
        if ir.name_of(op) in _RESHAPES:
            reread.append(op.operands[0])
        elif _is_elementwise(op) and not _work_of(op):
            reread += filter(ir.is_tensor, _inputs(op))
        elif _is_elementwise(op) or (op.operands and ir.name_of(op).startswith(_MAY_FUSE)):
            stored.add(value)
    return stored


def _uses_by_op(value: SSAValue) -> dict[Operation, list[Use]]:
    uses: dict[Operation, list[Use]] = {}
    for use in value.uses:
        uses.setdefault(use.operation, []).append(use)
    return uses


def _is_worth_recomputing(op: Operation, stored: set[SSAValue]) -> bool:
    """Return whether each user would load one tensor in its place, and add little work."""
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
    while (work := work + max(_work_of(op), 1)) <= _STORE_COST:
        match list(dict.fromkeys(_whole_inputs(op))):
            case [source] if source.has_one_use() and source not in stored:
                if not _is_elementwise(source.owner):
                    return not _could_end_a_kernel(source)
                op = source.owner  # type: ignore[assignment]
            case sources:
                return len(sources) <= 1
    return False


def _widens(op: Operation) -> bool:
    """Return whether an op widens its elements, so that storing its input takes less memory."""
    return any(ir.name_of(each).startswith("arith.ext") for each in ir.body_of(op).ops)


def _could_end_a_kernel(value: SSAValue) -> bool:
    """Return whether a kernel makes the value, and so could go on and store its user's result."""
    while isinstance(value, OpResult) and ir.name_of(value.op) in _RESHAPES:
        value = value.op.operands[0]
    return isinstance(value, OpResult) and ir.name_of(value.op) == "linalg.generic"


def _copy_for(op: Operation, uses: list[Use], number: int) -> None:
    copy = op.clone()
    copy.attributes[_COPY] = ir.attribute(str(number))
    ir.insert_before(uses[0].operation, copy)
    copy.location = op.location
    for use in uses:
        use.operation.operands[use.index] = copy.results[0]
