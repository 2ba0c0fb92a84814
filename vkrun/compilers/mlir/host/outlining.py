"""One op of a host program as a function of its own, and the host's side of a call to that.

A call passes 64-bit words: one for a scalar, and an address and a size for memory. A memref that
is not plain passes all the memory that it reaches, and then the dynamic parts of its layout.
"""

import math
from collections.abc import Iterator
from typing import Any

from xdsl.dialects import builtin
from xdsl.ir import Block, Operation, SSAValue

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.ir import memrefs
from vkrun.compilers.mlir.ir.writer import FunctionWriter, Term, listed

TOKEN = "!gpu.async.token"
RUNTIME = "func.func private @_vkrun_call(!llvm.ptr, index, index) -> index"


def captured_by(op: Operation) -> list[SSAValue]:
    return [x for x in dict.fromkeys(ir.free_values(op)) if ir.constant_of(x) is None]


def function_for(op: Operation, name: str) -> Operation:
    end = ir.create("func.return", location=op.location)
    body, values = Block([end]), dict[SSAValue, SSAValue]()
    for value in captured_by(op):
        values[value] = _receive(op, value.type, body, end)
    for inner in op.walk():
        for value in inner.operands:
            if value not in values and not op.is_ancestor(value.owner):
                is_token = str(value.type) == TOKEN
                copy = ir.create("gpu.wait", (), [TOKEN]) if is_token else value.owner.clone()  # type: ignore[union-attr]
                body.insert_op_before(copy, end)
                values[value] = copy.results[0]
    body.insert_op_before(op.clone(values), end)
    type_ = builtin.FunctionType.from_lists(body.arg_types, [])
    attributes = {"sym_name": builtin.StringAttr(name), "function_type": type_}
    return ir.create("func.func", (), (), attributes, [body], op.location)


def _receive(op: Operation, type_: Any, body: Block, end: Operation) -> SSAValue:
    is_memref, lanes = isinstance(type_, builtin.MemRefType), ir.lanes_of(type_)
    element = ir.element_of(type_)
    is_packed = lanes and (lanes[-1].bit_count() > 1 or element == "i1")
    if is_packed or (element == "index" and (is_memref or lanes)):
        raise ir.refusal(op, f"the host and the device lay out {type_} differently")
    if not is_memref or _is_plain(type_):
        return body.insert_arg(type_, len(body.args))
    memrefs.layout_of(op, type_)
    flat = body.insert_arg(builtin.MemRefType(type_.element_type, [ir.DYNAMIC]), len(body.args))
    parts = dict(zip(("offsets", "sizes", "strides"), _layout(type_), strict=True))
    counts = [each.count(ir.DYNAMIC) for each in parts.values()]
    dynamic = [body.insert_arg(builtin.IndexType(), len(body.args)) for _ in range(sum(counts))]
    attributes = {f"static_{key}": ir.array("i64", each) for key, each in parts.items()}
    attributes["operandSegmentSizes"] = ir.array("i32", [1, *counts])
    return ir.value_before(end, "memref.reinterpret_cast", [flat, *dynamic], type_, attributes)


def _is_plain(type_: Any) -> bool:
    return isinstance(type_.layout, builtin.NoneAttr) and ir.DYNAMIC not in type_.get_shape()


def _layout(type_: Any) -> list[list[int]]:
    """Return the offset, the sizes and the strides that a memref type states."""
    parts = [type_.get_offset()], type_.get_shape(), type_.get_strides()
    return [[ir.DYNAMIC if each is None else each for each in part] for part in parts]


def caller_of(op: Operation, name: str, code: bytes) -> str:
    """Return a function that takes what the op captures, and gives whether it has run."""
    f = FunctionWriter(op, [str(value.type) for value in captured_by(op)])
    words = [word for argument in f.arguments for word in _words(f, argument)]
    table = f.variable("i64", [len(words)])
    for position, word in enumerate(words):
        f.store(f.cast("index_cast", word, "i64"), table, [f.constant(position)])
    start = f.let(f"llvm.mlir.addressof @{name}_code : !llvm.ptr", "!llvm.ptr")
    status = f.call("_vkrun_call", [start, f.constant(len(code)), _address(f, table)], "index")
    stored = f'llvm.mlir.global private constant @{name}_code("{escaped(code)}")'
    return f"{stored}\n{f.text(name, [f.compare('ne', status, 0)])}"


def escaped(data: bytes) -> str:
    return "".join(f"\\{byte:02X}" for byte in data)


def _address(f: FunctionWriter, memref: Term) -> Term:
    op = f"memref.extract_aligned_pointer_as_index {memref} : {memref.type} -> index"
    return f.let(op, "index")


def _words(f: FunctionWriter, value: Term) -> Iterator[Term]:
    type_: Any = ir.attribute(value.type)
    if isinstance(type_, builtin.MemRefType):
        yield from _words_of_memory(f, value, type_)
    elif value.type != value.element:
        f.store(value, box := f.variable(value.type))
        yield from _words(f, box)
    elif ir.is_float(value.type):
        yield f.cast("bitcast", f.cast("extf", value, "f64"), "i64")
    else:
        yield (
            value
            if value.type == "index"
            else f.cast(f"ext{'su'[value.type == 'i1']}i", value, "i64")
        )


def _words_of_memory(f: FunctionWriter, memref: Term, type_: Any) -> Iterator[Term]:
    rank = len(memref.shape)
    base = f.fresh(str(builtin.MemRefType(type_.element_type, [], memory_space=type_.memory_space)))
    parts = [f.fresh("index") for _ in range(1 + 2 * rank)]
    types = listed([each.type for each in (base, *parts)])
    metadata = f"memref.extract_strided_metadata {memref} : {memref.type} -> {types}"
    f.do(f"{listed([base, *parts])} = {metadata}")
    offset, sizes, strides = parts[0], parts[1 : 1 + rank], parts[1 + rank :]
    count = f.arith("addi", offset, 1)
    for size, stride in zip(sizes, strides, strict=True):
        reach = f.arith("muli", f.arith("subi", size, 1), stride)
        count = f.arith("addi", count, f.arith("maxsi", reach, 0))
    for size in sizes:
        count = f.select(f.compare("eq", size, 0), size, count)
    item = ir.dtype_of(memref.element).itemsize * math.prod(ir.lanes_of(type_))
    yield from (_address(f, memref), f.arith("muli", count, item))
    stated = (each for part in _layout(type_) for each in part)
    yield from (part for part, each in zip(parts, stated, strict=True) if each == ir.DYNAMIC)
