"""Memory that is bytes, and `memref.view`, which shows those as another type."""

import dataclasses
import math
from typing import Any

from xdsl.ir import Operation

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.codegen.converter import Converter, pattern
from vkrun.compilers.mlir.codegen.core.vector import Vector, index
from vkrun.compilers.mlir.codegen.memory import View
from vkrun.compilers.mlir.codegen.ops import views
from vkrun.executable.sizes import apply

_DYNAMIC = "dynamic"


@pattern("gpu.dynamic_shared_memory")
def dynamic_memory(c: Converter, op: Operation) -> View:
    size = c.spec.dynamic_bytes
    if _DYNAMIC not in c.globals:
        count = size if isinstance(size, int) else None
        buffer = c.interface.buffer(op.results[0], _DYNAMIC, "i8", count, "Workgroup")
        c.globals[_DYNAMIC] = buffer
        if count is None:
            words = apply("arith.maxsi", apply("arith.ceildivsi", size, 4), 1)
            c.interface.spec_constants[f"{buffer.name}.length"] = words
    return View(
        c.globals[_DYNAMIC], index(c, 0), [c.from_host(size, "dynamic_bytes")], [index(c, 1)]
    )


@pattern("memref.view")
def view(c: Converter, op: Operation, source: View, shift: Vector, *sizes: Vector) -> View:
    type_: Any = op.results[0].type
    element, lanes = ir.element_of(type_), ir.lanes_of(type_)
    if element == "index" or math.prod(lanes[-1:]).bit_count() > 1 or (lanes and element == "i1"):
        raise c.refusal(f"the bytes of {type_.element_type} differ from one target to another")
    c.register_type(element)
    base = source.buffer.base or source.buffer
    assert base.layout.is_viewed, "analysis/buffers.py has not traced this memref"
    start, item = source.offset + shift, ir.dtype_of(element).itemsize
    if c.alignment(start.lane) < item:
        said = f"a view of {element} must start at a multiple of {item} bytes"
        if isinstance(start.lane, int):
            raise c.refusal(said)
        c.check((start % item).equals(0), said)
    typed = views.whole(c, dataclasses.replace(base, element=element, base=base), type_, sizes)
    end = start + math.prod(typed.sizes, start=index(c, item * math.prod(lanes)))
    room = (source.offset + source.sizes[0]).lane
    if isinstance(end.lane, int) and isinstance(room, int) and end.lane > room:
        raise c.refusal(f"it ends at byte {end.lane:,}, and its memory at {room:,}")
    return dataclasses.replace(typed, offset=start // item, guards=source.guards)
