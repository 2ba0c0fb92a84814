"""Reading ops: their names, attributes, regions, source lines and the symbols that they use."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from xdsl.dialects import builtin
from xdsl.ir import Block, Operation, OpResult, Region, SSAValue

from vkrun.base.errors import InputError, printable
from vkrun.compilers.mlir.ir.printer import NAME_KEY, spelled
from vkrun.compilers.mlir.ir.types import DYNAMIC

T = TypeVar("T")
CONTROL_FLOW = "scf.for", "scf.while", "scf.if", "scf.index_switch"


def name_of(op: Operation) -> str:
    name: Any = op.attributes.get(NAME_KEY)  # xDSL's property for it is slow.
    return op.name if name is None else str(name.data)


def find(root: Operation | Block | Region, *names: str) -> list[Operation]:
    """Return the ops with one of these names, at any depth, in the order of the text."""
    return [op for op in root.walk() if name_of(op) in names]


def body_of(op: Operation, region: int = 0) -> Block:
    """Return the one block of a region, or refuse the op."""
    blocks = op.regions[region].blocks
    if len(blocks) != 1:
        raise refusal(op, "it needs a body of one block")
    return blocks[0]


def children_of(op: Operation) -> list[Operation]:
    return list(body_of(op).ops)


def terminator_of(op: Operation, region: int = 0) -> Operation:
    if (last := body_of(op, region).last_op) is None:
        raise refusal(op, "its body is empty")
    return last


def free_values(op: Operation) -> Iterator[SSAValue]:
    """Yield each use, by the op or its regions, of a value from outside. Tokens are left out."""
    for inner in op.walk():
        for value in inner.operands:
            if not op.is_ancestor(value.owner) and "gpu.async.token" not in spelled(value.type):
                yield value


def get(op: Operation, key: str, default: object = None) -> Any:
    """Return a property or an attribute, as a plain Python value where it has one."""
    found = op.properties.get(key, op.attributes.get(key))
    return default if found is None else plain(found)


def plain(value: Any) -> Any:
    """Return an attribute as a number, a string or a list. Any other kind is left as it is."""
    match value:
        case builtin.IntegerAttr() | builtin.FloatAttr():
            return value.value.data
        case builtin.StringAttr() | builtin.AffineMapAttr():
            return value.data
        case builtin.BytesAttr():  # xDSL's reading of a string with escaped bytes.
            return value.data.decode(errors="replace")
        case builtin.ArrayAttr():
            return [plain(item) for item in value.data]
        case builtin.DenseArrayBase():
            return list(value.get_values())
        case builtin.SymbolRefAttr():
            return [part.data for part in (value.root_reference, *value.nested_references)]
        case builtin.UnregisteredAttr():
            return value.value.data.strip()
        case builtin.UnitAttr():
            return True
    return value


def constant_of(value: SSAValue) -> Any:
    """Return the value of a constant, or None for a value that is no constant."""
    if isinstance(value, OpResult) and name_of(value.op).endswith(".constant"):
        return get(value.op, "value")
    return None


def segments(op: Operation, values: Sequence[Any]) -> list[list[Any]]:
    """Split `values`, which has one item for each operand, into the op's groups of operands."""
    remaining = iter(values)
    return [[next(remaining) for _ in range(size)] for size in get(op, "operandSegmentSizes")]


def mixed(op: Operation, key: str, dynamic: Iterable[T]) -> list[int | T]:
    """Return a list such as `static_sizes`, with the next of `dynamic` for each dynamic entry."""
    remaining = iter(dynamic)
    return [next(remaining) if each == DYNAMIC else each for each in get(op, key)]


def line_of(op: Operation) -> int:
    """Return the source line of the op, or else of the nearest op around it that has one."""
    if isinstance(op.location, builtin.FileLineColLoc):
        return op.location.line.data
    parent = op.parent_op()
    return line_of(parent) if parent else 0


def where(op: Operation) -> str:
    """Return `file:line`, for a message about the op."""
    if isinstance(op.location, builtin.FileLineColLoc):
        return f"{op.location.filename.data}:{op.location.line.data}"
    parent = op.parent_op()
    return where(parent) if parent else "?"


def refusal(op: Operation, reason: str) -> InputError:
    """Return the error to raise for an op that vkrun cannot compile."""
    return InputError(f"{where(op)}: cannot lower {printable(name_of(op))}: {reason}")


def lookup(op: Operation, path: Sequence[str]) -> Operation:
    """Return the symbol that `op` refers to by this path, from the nearest scope that has it."""
    scope = op.parent_op()
    while scope is not None:
        found: Operation | None = scope
        for name in path:
            found = _symbol_in(found, name) if found and found.regions else None
        if found is not None:
            return found
        scope = scope.parent_op()
    raise refusal(op, f"@{printable(path[-1])} is not defined")


def _symbol_in(scope: Operation, name: str) -> Operation | None:
    """Return a module's symbol, from a table that is rebuilt only when it is out of date.

    A model has a symbol for each weight, so a search for each would take quadratic time.
    """
    if not name_of(scope).endswith(("module", "binary")):
        return None
    known: Operation | None = scope.__dict__.get("_symbols", {}).get(name)
    if known is None or known.parent_op() is not scope or get(known, "sym_name") != name:
        children = reversed(scope.regions[0].blocks[0].ops)
        table = scope.__dict__["_symbols"] = {get(each, "sym_name"): each for each in children}
        known = table.get(name)
    return known


def reached(root: Operation) -> Iterator[Operation]:
    """Yield the op, those in it, and those in every function that they call."""
    seen, waiting = {root}, [root]
    while waiting:
        for op in waiting.pop().walk():
            yield op
            if name_of(op) == "func.call" and (callee := lookup(op, get(op, "callee"))) not in seen:
                seen.add(callee)
                waiting.append(callee)
