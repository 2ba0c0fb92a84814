"""A program with `@main`: which of its ops go to the device, and what is left for the host."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from xdsl.dialects import builtin
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import Rewriter

from vkrun.base.errors import InputError, UnsupportedError, printable
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.frontend import (
    attention,
    cleanups,
    launches,
    mappings,
    signature,
    tensors,
)
from vkrun.compilers.mlir.frontend.lowered import LOWERED, Kernels
from vkrun.compilers.mlir.frontend.source import FOLD, Source
from vkrun.compilers.mlir.partition import outlining
from vkrun.compilers.mlir.partition.outlining import TOKEN
from vkrun.compilers.mlir.partition.partitioner import Partitioner
from vkrun.compilers.mlir.target import CompileTarget
from vkrun.compilers.mlir.writing import FunctionWriter
from vkrun.executable import Argument, Executable

_BUFFERISE = [
    "convert-elementwise-to-linalg",
    "convert-tensor-to-linalg",
    "one-shot-bufferize{bufferize-function-boundaries allow-return-allocs-from-loops"
    " function-boundary-type-conversion=identity-layout-map}",
    "convert-bufferization-to-memref",
    FOLD,
    "cse",
]
_GENERALISE = ["linalg-generalize-named-ops", "scf-forall-to-parallel", "lower-affine", FOLD]
_TO_LLVM = [
    "convert-linalg-to-loops",
    "convert-vector-to-scf",
    "async-to-async-runtime",
    "async-runtime-ref-counting",
    "expand-strided-metadata",
    "lower-affine",
    "convert-scf-to-cf",
    "convert-vector-to-llvm",
    "convert-async-to-llvm",
    "gpu-to-llvm",
    "reconcile-unrealized-casts",
]
_NEED_A_STREAM = "gpu.alloc", "gpu.dealloc", "gpu.memcpy", "gpu.memset"
_FILL_HELPERS = "fillResource", "fillI32Buffer", "fillF32Buffer"
_FROM_LIBC = {"write": "(i32, !llvm.ptr, i64) -> i64", "exit": "(i32) -> ()"}


class Site(NamedTuple):
    """An op that goes to the device, and its kernels."""

    op: Operation
    arguments: list[Argument]
    partitioner: Partitioner

    @property
    def is_optional(self) -> bool:
        """Whether the host could run it too."""
        return not ir.name_of(self.op).startswith("gpu.")

    @property
    def is_asynchronous(self) -> bool:
        return bool(self.op.results)


def already_lowered(module: Operation, main: Operation) -> Executable:
    """A program in the LLVM dialect makes the mgpu calls itself."""
    for op in module.walk():
        if not ir.name_of(op).startswith(("llvm.", "builtin.module", "gpu.binary", "gpu.launch_")):
            raise ir.refusal(op, "@main is in the LLVM dialect, so all else must be lowered too")
    result = ir.get(main, "function_type").partition("(")[0].strip()
    return Executable("main", host=ir.to_text(module), host_result=result)


def on_memrefs(source: Source, module: Operation) -> Operation:
    has_tensors = any(ir.is_tensor(x) for op in module.walk() for x in (*op.results, *op.operands))
    for function in ir.find(module, "func.func"):
        tensors.check_dialects(function)
    passes = [*_BUFFERISE * has_tensors, *_GENERALISE]
    module = source.run("bufferised", ir.to_text(module), passes)
    tensors.allow_fusing_in_contractions(module)
    return module


def plan(
    module: Operation, target: CompileTarget, lowered: Kernels
) -> tuple[list[Site], list[str]]:
    """The ops for the device, and a warning for each that must stay on the host."""
    sites, warnings = [], []
    for op in [x for function in _host_functions(module) for x in _device_work(function)]:
        if ir.name_of(op) == "gpu.launch_func" and tuple(ir.get(op, "kernel")) in lowered:
            _box_scalars(op)
        try:
            sites.append(_site(op, module, target._replace(fuses=False), lowered))
        except (InputError, UnsupportedError) as error:
            if ir.name_of(op).startswith("gpu."):
                raise
            warnings.append(f"{ir.where(op)}: {ir.name_of(op)} stays on the host: {error}")
    return sites, warnings


def _host_functions(module: Operation) -> list[Operation]:
    """All but those that only kernels call."""
    roots = ir.find(module, *launches.NAMES, "gpu.func")
    of_kernels = {
        _callee(x) for op in roots for x in ir.reached(op) if ir.name_of(x) == "func.call"
    }
    functions = [op for op in ir.children_of(module) if ir.name_of(op) == "func.func"]
    kept = [each for each in functions if each not in of_kernels]
    for function in kept:  # The list grows meanwhile.
        in_kernels = {x for launch in ir.find(function, "gpu.launch") for x in launch.walk()}
        for call in ir.find(function, "func.call"):
            if call not in in_kernels and _callee(call) not in kept:
                kept.append(_callee(call))
    return kept


def _callee(call: Operation) -> Operation:
    return ir.lookup(call, ir.get(call, "callee"))


def _device_work(op: Operation) -> Iterator[Operation]:
    name = ir.name_of(op)
    if name in (*launches.NAMES, "linalg.generic") or _is_beyond_mgpu(op) or _is_tiled(op):
        yield op
        return
    for region in op.regions:
        for inner in [inner for block in region.blocks for inner in block.ops]:
            yield from _device_work(inner)


def _is_beyond_mgpu(op: Operation) -> bool:
    """The mgpu calls copy only contiguous memory, and fill only with 16 or 32 bits."""
    if ir.name_of(op) not in ("gpu.memcpy", "gpu.memset"):
        return False
    types: list[Any] = [value.type for value in op.operands if ir.is_memref(value)]
    is_odd = ir.name_of(op) == "gpu.memset" and ir.element_of(types[0])[-2:] not in ("16", "32")
    return is_odd or not all(isinstance(each.layout, builtin.NoneAttr) for each in types)


def _is_tiled(op: Operation) -> bool:
    """A plain parallel loop stays on the host, where it may be what checks a kernel."""
    if ir.name_of(op) != "scf.parallel" or op.results or ir.find(op, *launches.NAMES):
        return False
    return mappings.is_mapped(op) or any(
        ir.name_of(each) == "linalg.generic" or ir.get(each, attention.FOR_THE_DEVICE)
        for each in op.walk()
    )


def _site(op: Operation, module: Operation, target: CompileTarget, lowered: Kernels) -> Site:
    holder: Any = op
    while ir.name_of(holder) != "func.func":
        holder = holder.parent_op()
    name = ir.get(op, "kernel", [f"{ir.get(holder, 'sym_name')}_kernel"])[-1]
    is_optional = not ir.name_of(op).startswith("gpu.")
    if is_optional and any(ir.name_of(each) == "vector.print" for each in ir.reached(op)):
        raise InputError("it prints, and a device would change the order of its lines")
    function = outlining.function_for(op, name)
    ir.body_of(module).add_op(function)  # From there it finds what it calls.
    try:
        cleanups.clean(function)
        launches.refuse_ids_outside_launches(function)
        names = [f"arg{each.index}" for each in ir.body_of(function).args]
        arguments = signature.describe(function, names, ir.body_of(function).arg_types)
        partitioner = Partitioner(target, function, names, lowered)
        partitioner.add_function()
    finally:
        ir.detach(function)
    if is_optional and partitioner.warnings:
        raise InputError(partitioner.warnings[0])
    return Site(op, arguments, partitioner)


def _box_scalars(launch: Operation) -> None:
    """MLIR's own conversion to SPIR-V gives each scalar a buffer, and an index 32 bits."""
    first = sum(ir.get(launch, "operandSegmentSizes")[:11])
    for position, value in enumerate(launches.arguments_of(launch), first):
        if not ir.is_memref(value):
            if str(value.type) == "index":
                value = _in_32_bits(value, launch)
            type_, counts = builtin.MemRefType(value.type, []), "array<i32: 0, 0>"
            box = ir.value_before(
                launch, "memref.alloc", (), type_, {"operandSegmentSizes": counts}
            )
            ir.insert_before(launch, ir.create("memref.store", [value, box]))
            ir.insert_before(launch.next_op, ir.create("memref.dealloc", [box]))
            launch.operands[position] = box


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


def to_llvm(
    source: Source, module: Operation, sites: Sequence[Site], codes: Sequence[bytes]
) -> str:
    """Put a call in the place of each site. `codes` has what the runtime needs for each."""
    kept = _host_functions(module)
    for op in ir.children_of(module):
        if ir.name_of(op) in ("gpu.module", "func.func", *LOWERED) and op not in kept:
            ir.detach(op)
    added = [outlining.RUNTIME]
    for number, (site, code) in enumerate(zip(sites, codes, strict=True)):
        added.append(outlining.caller_of(site.op, name := f"vkrun_site{number}", code))
        _call_in_place(site, name)
    for op in ir.find(module, *_NEED_A_STREAM):
        if TOKEN not in map(str, op.result_types) and not ir.get(op, "hostShared"):
            _make_asynchronous(op)
    for op in ir.find(module, "func.func"):
        # LLVM's tests leave it to their pipeline to ask for these helpers' C interface.
        if ir.get(op, "sym_name").startswith(_FILL_HELPERS) and not op.regions[0].blocks:
            op.attributes["llvm.emit_c_interface"] = ir.attribute("unit")
    added += _reporting_assertions(module)
    symbols = "\n".join([*map(ir.to_text, ir.children_of(module)), *added])
    has_async = any(ir.name_of(op).startswith("async.") for op in module.walk())
    passes = [each for each in _TO_LLVM if has_async or "async" not in each]
    return source.tools.optimise("host", symbols, passes)


def _call_in_place(site: Site, name: str) -> None:
    op, captured = site.op, outlining.captured_by(site.op)
    has_run = ir.value_before(op, "func.call", captured, "i1", {"callee": f"@{name}"})
    if site.is_optional:
        arms = [Block([ir.create("scf.yield", location=op.location)]) for _ in range(2)]
        ir.insert_before(op, ir.create("scf.if", [has_run], blocks=arms))
        ir.detach(op)
        arms[1].insert_op_before(op, arms[1].last_op)  # type: ignore[arg-type]
        return
    # The device runs everything in the order of the calls, so a token need only be handed on.
    tokens = [value for value in op.operands if str(value.type) == TOKEN]
    if op.results and len(tokens) != 1:
        tokens = [ir.value_before(op, "gpu.wait", tokens, TOKEN)]
    Rewriter.replace_op(op, [], tokens[: len(op.results)])


def _reporting_assertions(module: Operation) -> Iterator[str]:
    """MLIR's own `cf.assert` aborts, which loses its message and all other buffered output."""
    assertions = ir.find(module, "cf.assert")
    taken = {ir.get(op, "sym_name") for op in ir.children_of(module)}
    for name, type_ in _FROM_LIBC.items():
        if assertions and name not in taken:
            yield f"func.func private @{name}{type_}"
    for number, op in enumerate(assertions):
        message, name = printable(ir.get(op, "msg")), f"vkrun_assert{number}"
        said = f"vkrun: line {ir.line_of(op)}: assertion failed: {message}\n".encode()
        yield f'llvm.mlir.global private constant @{name}_message("{outlining.escaped(said)}")'
        # A function of its own, since some regions cannot hold the blocks that a branch becomes.
        f = FunctionWriter(op, ["i1"])
        with f.only_if(f.compare("eq", f.arguments[0], 0)):
            text = f.let(f"llvm.mlir.addressof @{name}_message : !llvm.ptr", "!llvm.ptr")
            f.call("write", [f.constant(2, "i32"), text, f.constant(len(said), "i64")], "i64")
            f.call("exit", [f.constant(1, "i32")])
        yield f.text(name, [])
        Rewriter.replace_op(op, ir.create("func.call", op.operands, (), {"callee": f"@{name}"}))


def _make_asynchronous(op: Operation) -> None:
    """MLIR lowers these ops only on a stream: start one, and wait for it."""
    first = ir.create("gpu.wait", (), [TOKEN])
    attributes = {**op.attributes, **op.properties}
    if "operandSegmentSizes" in attributes:
        _, sizes, symbols = ir.get(op, "operandSegmentSizes")
        attributes["operandSegmentSizes"] = ir.attribute(f"array<i32: 1, {sizes}, {symbols}>")
    waits = [value for value in op.operands if str(value.type) == TOKEN]
    operands = [*first.results, *op.operands[len(waits) :]]
    queued = ir.create(ir.name_of(op), operands, [*op.result_types, TOKEN], attributes)
    if waits:
        ir.insert_before(op, ir.create("gpu.wait", waits))
    ir.insert_before(op, first, queued, ir.create("gpu.wait", queued.results[-1:]))
    Rewriter.replace_op(op, [], queued.results[:-1])
