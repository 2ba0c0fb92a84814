"""The host's side of a program with `@main`, from tensors down to the LLVM dialect."""

from collections.abc import Iterator, Sequence

from xdsl.ir import Block, Operation
from xdsl.rewriter import Rewriter

from vkrun.base.errors import printable
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.host import outlining
from vkrun.compilers.mlir.host.definitions import replacement
from vkrun.compilers.mlir.host.definitions.functions import Definitions
from vkrun.compilers.mlir.host.outlining import TOKEN
from vkrun.compilers.mlir.host.sites import Site, compile_all, host_functions, is_optional
from vkrun.compilers.mlir.ir.writer import FunctionWriter
from vkrun.compilers.mlir.passes.safety import size_checks
from vkrun.compilers.mlir.precompiled import LOWERED, Kernels
from vkrun.compilers.mlir.source import Source
from vkrun.compilers.mlir.target import CompileTarget
from vkrun.compilers.options import Options
from vkrun.executable.encoding import encode
from vkrun.executable.programs import HostCall, HostProgram

_TO_LLVM = [
    "convert-linalg-to-loops",
    "func.func(lower-vector-mask)",
    "convert-vector-to-scf",
    "async-to-async-runtime",
    "async-runtime-ref-counting",
    "expand-strided-metadata",
    "lower-affine",
    "math-expand-ops{ops=clampf}",
    "convert-math-to-funcs",
    "convert-math-to-llvm{approximate-log1p=false}",
    "convert-math-to-libm",
    "convert-scf-to-cf",
    "convert-vector-to-llvm{force-32bit-vector-indices=false}",
    "convert-async-to-llvm",
    "gpu-to-llvm",
    "reconcile-unrealized-casts",
]
_NEED_A_STREAM = "gpu.alloc", "gpu.dealloc", "gpu.memcpy", "gpu.memset"
_FILL_HELPERS = "fillResource", "fillI32Buffer", "fillF32Buffer"
_FROM_LIBC = {"write": "(i32, !llvm.ptr, i64) -> i64", "exit": "(i32) -> ()"}


def already_lowered(source: Source, main: Operation) -> HostProgram:
    """Return a program in the LLVM dialect as it is. It makes the mgpu calls itself."""
    reason = "@main is in the LLVM dialect, so all else must be lowered too"
    source.require_llvm(text := ir.to_text(source.module), reason)
    result = ir.get(main, "function_type").partition("(")[0].strip()
    return HostProgram(text, result)


def lower(
    source: Source,
    module: Operation,
    result: str,
    target: CompileTarget,
    options: Options,
    precompiled: Kernels,
) -> HostProgram:
    """Compile a bufferised program. `result` is the type that `@main` gives."""
    sites, warnings = compile_all(source, module, target, options, precompiled)
    calls = [
        HostCall(
            site.executable,
            f"{ir.where(site.op)}: {ir.name_of(site.op)}" if is_optional(site.op) else None,
            not site.op.results,  # With a token, it is asynchronous.
            options.subgroup_size,
        )
        for site in sites
    ]
    return HostProgram(
        _to_llvm(source, module, sites, [*map(encode, calls)]),
        result,
        modules=[code for site in sites for code in site.executable.modules],
        warnings=warnings,
        notes=[note for site in sites for note in site.executable.notes],
    )


def _to_llvm(
    source: Source, module: Operation, sites: Sequence[Site], codes: Sequence[bytes]
) -> str:
    """Put a call in the place of each site. `codes` has what the runtime needs for each."""
    kept = host_functions(module)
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
    for op in ir.find(module, "memref.subview"):
        size_checks.check_slice(op)
    for op in ir.find(module, "linalg.generic"):
        size_checks.check_operands(op)
    added += _reporting_assertions(module)
    added += _definitions_for(module)
    symbols = "\n".join([*map(ir.to_text, ir.children_of(module)), *added])
    has_async = any(ir.name_of(op).startswith("async.") for op in module.walk())
    passes = [each for each in _TO_LLVM if has_async or "async" not in each]
    text = source.tools.optimise("host", symbols, passes)
    source.require_llvm(text, "MLIR has no lowering of it for the host")
    return text


def _call_in_place(site: Site, name: str) -> None:
    op, captured = site.op, outlining.captured_by(site.op)
    has_run = ir.value_before(op, "func.call", captured, "i1", {"callee": f"@{name}"})
    if is_optional(site.op):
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


def _definitions_for(module: Operation) -> list[str]:
    """Return the functions that take the place of the ops that MLIR would get wrong."""
    is_declared = any(ir.get(op, "sym_name") == "expm1" for op in ir.children_of(module))
    needs_libm = ir.find(module, "math.expm1") and not is_declared
    replacement.replace_in_host_program(module, definitions := Definitions())
    return definitions.take() + ["func.func private @expm1(f64) -> f64"] * bool(needs_libm)


def _reporting_assertions(module: Operation) -> Iterator[str]:
    """Replace each `cf.assert` by a call, and yield the functions that report the failures.

    MLIR's own lowering aborts, which loses the message and all other buffered output.
    """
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
    """Start a stream for the op, and wait for it, since MLIR lowers these ops only on a stream."""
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
