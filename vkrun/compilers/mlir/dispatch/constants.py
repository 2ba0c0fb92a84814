"""The contents of the constant globals that a function reads."""

import numpy as np
from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.dispatch.builder import checked_element
from vkrun.executable.function import Resource


def contents_of(op: Operation) -> bytes | Resource:
    """Return the bytes of a `memref.get_global`, or the resource that has them."""
    element, definition = checked_element(op, op.results[0]), ir.lookup(op, ir.get(op, "name"))
    contents = ir.get(definition, "initial_value")
    if not (isinstance(contents, ir.Dense | ir.Blob) and ir.get(definition, "constant")):
        raise ir.refusal(op, "the global must be a constant with its elements given")
    if isinstance(contents, ir.Blob):
        if element == "index":
            raise ir.refusal(op, "a dense_resource cannot hold an index, which has 32 bits here")
        return Resource(contents.key)
    stored = np.asarray(contents.values()).astype(ir.dtype_of(element))
    if element == "index" and (stored != contents.values()).any():
        raise ir.refusal(op, "an index in memory has 32 bits, and one of these has more")
    return stored.tobytes()
