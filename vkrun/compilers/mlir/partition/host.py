"""The host side of a program with `@main`, prepared for MLIR's lowering to the mgpu calls."""

from collections.abc import Sequence
from typing import Any

from xdsl.dialects.builtin import MemRefType
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.rewriter import Rewriter

from vkrun.base.errors import printable
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.frontend import launches
from vkrun.compilers.mlir.frontend.launches import Launched
from vkrun.compilers.mlir.frontend.source import FOLD
from vkrun.compilers.mlir.partition.captures import Root
from vkrun.compilers.mlir.partition.dispatches import Partitioner
from vkrun.compilers.mlir.target import CompileTarget

OUTLINE = ["gpu-launch-sink-index-computations", "gpu-kernel-outlining", FOLD]
TO_LLVM = [
    "convert-linalg-to-loops",
    "convert-vector-to-scf",
    "expand-strided-metadata",
    "lower-affine",
    "convert-scf-to-cf",
    "convert-vector-to-llvm",
    "gpu-to-llvm{use-bare-pointers-for-kernels=true intersperse-sizes-for-kernels=true}",
    "reconcile-unrealized-casts",
]
_NEED_A_STREAM = ("gpu.alloc", "gpu.dealloc", "gpu.memcpy", "gpu.memset")
_TOKEN = "!gpu.async.token"
_FROM_LIBC = {"write": "(i32, !llvm.ptr, i64) -> i64", "exit": "(i32) -> ()"}


def plan(target: CompileTarget, kernel: Launched) -> Partitioner:
    """The mgpu calls pass only pointers, so a scalar comes in a buffer of its own."""
    function, count = kernel.function, len(ir.get(kernel.function, "function_type").inputs)
    partitioner = Partitioner(target, function, [f"arg{number}" for number in range(count)])
    for number, value in enumerate(partitioner.arguments):
        type_: Any = value.type
        partitioner.roots[value] = Root(f"arg{number}", number)
        if ir.is_memref(value):
            if ir.DYNAMIC in type_.get_shape() or type_.get_offset() is None:
                raise ir.refusal(function, f"a host program cannot pass the dynamic type {type_}")
            lanes = ir.shape_of(type_.element_type)
            if ir.element_of(type_) == "index" or (lanes and lanes[-1].bit_count() > 1):
                raise ir.refusal(function, f"the host and the device lay out {type_} differently")
    partitioner.add_kernel(function, kernel.local_size)
    return partitioner


def rewrite(
    module: Operation, found: dict[Launched, list[Operation]], codes: Sequence[bytes]
) -> None:
    """Put the SPIR-V in the place of the kernels."""
    for op in list(module.walk()):
        synchronous = not any(str(value.type) == _TOKEN for value in op.results)
        if ir.name_of(op) in _NEED_A_STREAM and synchronous and not ir.get(op, "hostShared"):
            _make_asynchronous(op)
        # LLVM's tests leave it to their pipeline to ask for these helpers' C interface.
        if ir.name_of(op) == "func.func" and ir.get(op, "sym_name").startswith("fillResource"):
            op.attributes["llvm.emit_c_interface"] = ir.attribute("unit")
    for number, (sites, code) in enumerate(zip(found.values(), codes, strict=True)):
        environment = "#spirv.target_env<#spirv.vce<v1.0, [], []>, #spirv.resource_limits<>>"
        attributes = {
            "sym_name": f'"vkrun_kernel{number}"',
            "objects": f'[#gpu.object<{environment}, "{_escaped(code)}">]',
            "offloadingHandler": "#gpu.select_object",
        }
        ir.insert_before(
            ir.body_of(module).first_op, ir.create("gpu.binary", attributes=attributes)
        )
        for site in sites:
            path: Any = site.properties["kernel"]
            site.properties["kernel"] = type(path)(f"vkrun_kernel{number}", path.nested_references)
            _box_scalars(site)
    for op in [op for op in module.walk() if ir.name_of(op) == "gpu.module"]:
        Rewriter.erase_op(op)
    _report_assertions(module)


def _report_assertions(module: Operation) -> None:
    """MLIR's own `cf.assert` aborts, which loses its message and all other buffered output."""
    top = ir.body_of(module)
    assertions = [op for op in module.walk() if ir.name_of(op) == "cf.assert"]
    taken = {ir.get(op, "sym_name") for op in top.ops}

    def define(kind: str, name: str, body: Block | None = None, **attributes: str) -> None:
        op = ir.create(kind, (), (), {"sym_name": f'"{name}"', **attributes})
        op.add_region(Region(body or []))
        top.add_op(op)

    for name, type_ in _FROM_LIBC.items():
        if assertions and name not in taken:
            define("func.func", name, function_type=type_, sym_visibility='"private"')
    for number, op in enumerate(assertions):
        message = printable(ir.get(op, "msg"))
        said = f"vkrun: line {ir.line_of(op)}: assertion failed: {message}\n".encode()
        name = f"vkrun_assert{number}"
        define(
            "llvm.mlir.global",
            f"{name}_message",
            global_type=f"!llvm.array<{len(said)} x i8>",
            linkage="#llvm.linkage<private>",
            value=f'"{_escaped(said)}"',
        )
        text = ir.create(
            "llvm.mlir.addressof", (), ["!llvm.ptr"], {"global_name": f"@{name}_message"}
        )
        stderr, length, status = (
            ir.create("arith.constant", (), [type_], {"value": f"{value} : {type_}"})
            for value, type_ in ((2, "i32"), (len(said), "i64"), (1, "i32"))
        )
        written = [each.results[0] for each in (stderr, text, length)]
        failing = [
            *(text, stderr, length, status),
            ir.create("func.call", written, ["i64"], {"callee": "@write"}),
            ir.create("func.call", status.results, (), {"callee": "@exit"}),
        ]
        # A function of its own, since some regions cannot hold the blocks that a branch becomes.
        body = Block(arg_types=op.operand_types)
        arms = [Block([*ops, ir.create("scf.yield")]) for ops in ([], failing)]
        body.add_ops([ir.create("scf.if", body.args, blocks=arms), ir.create("func.return")])
        define("func.func", name, body, function_type="(i1) -> ()")
        Rewriter.replace_op(op, ir.create("func.call", op.operands, (), {"callee": f"@{name}"}))


def _escaped(data: bytes) -> str:
    return "".join(f"\\{byte:02X}" for byte in data)


def _make_asynchronous(op: Operation) -> None:
    """MLIR lowers these ops only on a stream: start one, and wait for it."""
    first = ir.create("gpu.wait", (), [_TOKEN])
    attributes = {**op.attributes, **op.properties}
    if "operandSegmentSizes" in attributes:
        _, sizes, symbols = ir.get(op, "operandSegmentSizes")
        attributes["operandSegmentSizes"] = ir.attribute(f"array<i32: 1, {sizes}, {symbols}>")
    waits = [value for value in op.operands if str(value.type) == _TOKEN]
    operands = [*first.results, *op.operands[len(waits) :]]
    queued = ir.create(ir.name_of(op), operands, [*op.result_types, _TOKEN], attributes)
    if waits:
        ir.insert_before(op, ir.create("gpu.wait", waits))
    ir.insert_before(op, first, queued, ir.create("gpu.wait", queued.results[-1:]))
    Rewriter.replace_op(op, [], queued.results[:-1])


def _in_32_bits(index: SSAValue, launch: Operation) -> SSAValue:
    narrow = ir.value_before(launch, "arith.index_cast", [index], "i32")
    # MLIR could take a cast back to index for the original, so the comparison is in i64.
    sides = [
        ir.value_before(launch, name, [value], "i64")
        for name, value in (("arith.extsi", narrow), ("arith.index_cast", index))
    ]
    fits = ir.value_before(launch, "arith.cmpi", sides, "i1", {"predicate": "0"})
    message = '"an index argument does not fit in the 32 bits that it has in a kernel"'
    ir.insert_before(launch, ir.create("cf.assert", [fits], (), {"msg": message}))
    return narrow


def _box_scalars(launch: Operation) -> None:
    ops: list[Operation] = []
    arguments = launches.arguments_of(launch)
    first = sum(ir.get(launch, "operandSegmentSizes")[:11])
    for position, value in enumerate(arguments, first):
        if not ir.is_memref(value):
            if str(value.type) == "index":
                value = _in_32_bits(value, launch)
            segments = {"operandSegmentSizes": "array<i32: 0, 0>"}
            box = ir.create("memref.alloca", (), [MemRefType(value.type, [])], segments)
            ops += [box, ir.create("memref.store", [value, box.results[0]])]
            launch.operands[position] = box.results[0]
    if launch.results:
        ir.insert_before(launch, *ops)
        return
    # Each launch puts its parameters on the stack, which a long loop would overflow.
    body = Block([*ops, launch.clone(), ir.create("memref.alloca_scope.return")])
    ir.insert_before(launch, ir.create("memref.alloca_scope", blocks=[body]))
    Rewriter.erase_op(launch)
