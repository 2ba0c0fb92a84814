"""The globals that a function uses, and their first contents."""

import numpy as np
from xdsl.ir import Operation
from xdsl.rewriter import InsertPoint, Rewriter

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch.builder import checked_element
from vkrun.compilers.mlir.ir import memrefs
from vkrun.executable.function import Resource


def is_mutable(op: Operation) -> bool:
    """Return whether calls may write what a `memref.get_global` gives."""
    definition = ir.lookup(op, ir.get(op, "name"))
    return not (ir.get(definition, "constant") or memrefs.is_workgroup(op.results[0].type))


def hoist_mutable(function: Operation) -> None:
    """Leave one `memref.get_global` of each mutable global, at the top, to give it one buffer."""
    body, first = ir.body_of(function), dict[str, Operation]()
    for op in filter(is_mutable, ir.find(function, "memref.get_global")):
        if (kept := first.setdefault(ir.get(op, "name")[-1], op)) is op:
            ir.detach(op)
            Rewriter.insert_op(op, InsertPoint.at_start(body))
        else:
            Rewriter.replace_op(op, [], kept.results)


def contents_of(op: Operation) -> bytes | Resource | None:
    """Return the bytes of a `memref.get_global`, the resource that has them, or None for zeros."""
    element, definition = checked_element(op, op.results[0]), ir.lookup(op, ir.get(op, "name"))
    contents = ir.get(definition, "initial_value")
    if contents is True and is_mutable(op):  # It is `uninitialized`.
        return None
    if not isinstance(contents, ir.Dense | ir.Blob) or memrefs.is_workgroup(op.results[0].type):
        raise ir.refusal(op, "the global must have its elements given")
    if isinstance(contents, ir.Blob):
        if element == "index":
            raise ir.refusal(op, "a dense_resource cannot hold an index, which has 32 bits here")
        return Resource(contents.key)
    stored = np.asarray(contents.values()).astype(ir.dtype_of(element))
    if element == "index" and (stored != contents.values()).any():
        raise ir.refusal(op, "an index in memory has 32 bits, and one of these has more")
    data = stored.tobytes()
    return None if is_mutable(op) and not data.strip(b"\0") else data
