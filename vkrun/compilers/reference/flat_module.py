"""One flat module for one process, in which everything happens in order."""

from collections.abc import Iterable

from xdsl.dialects import builtin
from xdsl.ir import Operation
from xdsl.rewriter import InsertPoint, Rewriter

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.host.definitions.functions import DEFINITION_PREFIX, Definitions
from vkrun.compilers.mlir.ir import memrefs
from vkrun.compilers.mlir.ir.writer import FunctionWriter, Term

_SYMBOL_KEYS = {"func.call": "callee", "memref.get_global": "name", "gpu.launch_func": "kernel"}
# All memory is freed when the process ends.
_NEEDLESS = "memref.dealloc", "gpu.dealloc", "gpu.wait", "gpu.host_register", "gpu.host_unregister"
_PRINTING = "gpu.printf", "vector.print"  # The reference gives results, and prints nothing.


def reached_from(roots: Iterable[Operation]) -> dict[Operation, list[Operation]]:
    """Return the roots and every symbol that they lead to, each with the ops that refer to it."""
    users: dict[Operation, list[Operation]] = {root: [] for root in roots}
    waiting = list(users)
    while waiting:
        for op in ir.find(waiting.pop(), *_SYMBOL_KEYS):
            name = ir.get(op, _SYMBOL_KEYS[ir.name_of(op)])
            if name[0].startswith((DEFINITION_PREFIX, "vkrun_launch")):
                continue
            symbol = ir.lookup(op, name)
            if ir.name_of(symbol) == "func.func" and not symbol.regions[0].blocks:
                raise ir.refusal(op, "the function that it calls has no body")
            waiting += [symbol] * (symbol not in users)
            users.setdefault(symbol, []).append(op)
    return users


def flatten(entry: Operation) -> Operation:
    """Move all that the entry point needs to a new module, under names that libc does not have."""
    symbols = reached_from([entry])
    for number, (symbol, users) in enumerate(symbols.items()):
        ir.detach(symbol)
        symbol.attributes.pop("sym_name", None)
        symbol.properties["sym_name"] = builtin.StringAttr(name := f"vkrun_symbol{number}")
        for op in users:
            op.properties[_SYMBOL_KEYS[ir.name_of(op)]] = builtin.SymbolRefAttr(name)
        if ir.name_of(symbol) == "memref.global" and ir.get(symbol, "initial_value") is None:
            symbol.properties["initial_value"] = builtin.UnitAttr()
    return builtin.ModuleOp(list(symbols))


def serialise(module: Operation, definitions: Definitions) -> None:
    """Make the module sequential: transfers become copies, and atomics plain updates."""
    for op in ir.find(module, *_NEEDLESS, *_PRINTING):
        Rewriter.erase_op(op, safe_erase=False)
    for op in ir.find(module, "gpu.alloc", "gpu.memcpy", "gpu.memset"):
        _on_the_host(op, definitions)
    for op in ir.find(module, "memref.memory_space_cast", "memref.assume_alignment"):
        Rewriter.replace_op(op, [], op.operands)
    for op in ir.find(module, "memref.atomic_rmw"):
        definitions.replace(op, _atomic)
    for op in ir.find(module, "memref.generic_atomic_rmw"):
        old = ir.value_before(op, "memref.load", op.operands, op.results[0].type)
        *_, end = ir.children_of(op)
        Rewriter.inline_block(ir.body_of(op), InsertPoint.before(op), [old])
        store = ir.create("memref.store", [*end.operands, *op.operands], location=op.location)
        Rewriter.replace_op(end, store)
        Rewriter.replace_op(op, [], [old])


def _on_the_host(op: Operation, definitions: Definitions) -> None:
    operands = [value for value in op.operands if "gpu.async.token" not in str(value.type)]
    if ir.name_of(op) == "gpu.alloc":
        counts = {"operandSegmentSizes": f"array<i32: {len(operands)}, 0>"}
        memory = ir.value_before(op, "memref.alloc", operands, op.results[0].type, counts)
        op.results[0].replace_all_uses_with(memory)
    elif ir.name_of(op) == "gpu.memcpy":
        ir.insert_before(op, ir.create("memref.copy", operands[::-1]))
    else:
        ir.insert_before(op, fill := ir.create("gpu.memset", operands))
        definitions.replace(fill, _fill)
    Rewriter.erase_op(op, safe_erase=False)


def _fill(f: FunctionWriter, op: Operation, memref: Term, value: Term) -> None:
    f.do(f"linalg.fill ins({value} : {value.type}) outs({memref} : {memref.type})")


def _atomic(f: FunctionWriter, op: Operation, value: Term, memref: Term, *at: Term) -> Term:
    kind, old = memrefs.ATOMIC_KINDS[ir.get(op, "kind")], f.load(memref, at)
    f.store(value if kind == "assign" else f.arith(kind, old, value), memref, at)
    return old
