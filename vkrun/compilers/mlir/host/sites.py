"""The ops of a program with `@main` that go to the device."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from xdsl.dialects import builtin
from xdsl.ir import Operation, OpResult, SSAValue

from vkrun.base.errors import InputError, UnsupportedError
from vkrun.compilers.mlir import ir, lowering
from vkrun.compilers.mlir.analysis import signature
from vkrun.compilers.mlir.dispatch.rewrites import mapped_loops
from vkrun.compilers.mlir.host import outlining
from vkrun.compilers.mlir.ir import launches
from vkrun.compilers.mlir.passes.bufferization import memref_simplification
from vkrun.compilers.mlir.passes.decomposition import attention
from vkrun.compilers.mlir.precompiled import Kernels
from vkrun.compilers.mlir.source import Source
from vkrun.compilers.mlir.target import CompileTarget
from vkrun.compilers.options import Options
from vkrun.executable.function import Argument, Executable, Signature


class Site(NamedTuple):
    """An op that goes to the device, and its kernels."""

    op: Operation
    executable: Executable


def is_optional(op: Operation) -> bool:
    """Return whether the host could run the op too. It cannot reach the device's own memory."""
    allocations = (_maker_of(each) for each in ir.free_values(op) if ir.is_memref(each))
    return not ir.name_of(op).startswith("gpu.") and not any(
        each and ir.name_of(each) == "gpu.alloc" and not ir.get(each, "hostShared")
        for each in allocations
    )


def _maker_of(memref: SSAValue) -> Operation | None:
    """Return the op that a view is a view of, if that is in the same function."""
    if not isinstance(memref, OpResult):
        return None
    return next(map(_maker_of, filter(ir.is_memref, memref.op.operands)), memref.op)


def _refuse_effects_in_order(op: Operation) -> None:
    """Refuse a parallel op that prints.

    A program may rely on the host's taking its steps in order.
    """
    if any(ir.name_of(each) == "vector.print" for each in ir.reached(op)):
        raise InputError("it prints, and a device would change the order of its lines")
    stores = ir.find(op, "memref.store", "vector.store", "vector.transfer_write")
    if ir.name_of(op) == "linalg.generic" and stores:
        raise InputError("its body stores to memory, which its steps may race for")


def compile_all(
    source: Source, module: Operation, target: CompileTarget, options: Options, precompiled: Kernels
) -> tuple[list[Site], list[str]]:
    """Return the ops that go to the device, and a warning for each that must stay on the host."""
    # Any memrefs of a program may overlap, and a site has no fallback.
    options = dataclasses.replace(options, fuses_arguments=False, makes_assumptions=False)
    emitted, warnings = {}, []
    for op in [x for function in host_functions(module) for x in _device_work(function)]:
        if ir.name_of(op) == "gpu.launch_func" and tuple(ir.get(op, "kernel")) in precompiled:
            _box_scalars(op)
        try:
            with _outlined(op, module) as (function, arguments):
                graph = lowering.graph_of(source, function, arguments, target, options, precompiled)
                emitted[op] = lowering.emit(
                    source, graph, Signature(arguments), target, options, precompiled
                )
        except (InputError, UnsupportedError) as error:
            if not is_optional(op):
                raise
            warnings.append(f"{ir.where(op)}: {ir.name_of(op)} stays on the host: {error}")
    return [*map(Site, emitted, lowering.serialise(source, [*emitted.values()]))], warnings


def host_functions(module: Operation) -> list[Operation]:
    """Return the functions of a program, but for those that only kernels call."""
    roots = ir.find(module, *launches.NAMES, "gpu.func")
    of_kernels = {
        _callee(x) for op in roots for x in ir.reached(op) if ir.name_of(x) == "func.call"
    }
    functions = [op for op in ir.children_of(module) if ir.name_of(op) == "func.func"]
    kept = [each for each in functions if each not in of_kernels]
    for function in kept:  # The list grows meanwhile.
        in_kernels = {x for launch in ir.find(function, "gpu.launch") for x in launch.walk()}
        for call in ir.find(function, "func.call", "func.constant"):
            if call not in in_kernels and _callee(call) not in kept:
                kept.append(_callee(call))
    return kept


def _callee(call: Operation) -> Operation:
    return ir.lookup(call, ir.get(call, "callee") or ir.get(call, "value"))


def _device_work(op: Operation) -> Iterator[Operation]:
    name = ir.name_of(op)
    if name in (*launches.NAMES, "linalg.generic") or _is_beyond_mgpu(op) or _is_tiled(op):
        yield op
        return
    for region in op.regions:
        for inner in [inner for block in region.blocks for inner in block.ops]:
            yield from _device_work(inner)


def _is_beyond_mgpu(op: Operation) -> bool:
    """Return whether a copy or a fill has gaps or elements that the mgpu calls cannot take."""
    if ir.name_of(op) not in ("gpu.memcpy", "gpu.memset"):
        return False
    types: list[Any] = [value.type for value in op.operands if ir.is_memref(value)]
    is_odd = ir.name_of(op) == "gpu.memset" and ir.element_of(types[0])[-2:] not in ("16", "32")
    return is_odd or not all(isinstance(each.layout, builtin.NoneAttr) for each in types)


def _is_tiled(op: Operation) -> bool:
    """Return whether a parallel loop goes to the device.

    A plain one may be what checks a kernel.
    """
    if ir.name_of(op) != "scf.parallel" or op.results or ir.find(op, *launches.NAMES):
        return False
    return mapped_loops.is_mapped(op) or any(
        ir.name_of(each) == "linalg.generic" or ir.get(each, attention.FOR_THE_DEVICE)
        for each in op.walk()
    )


@contextlib.contextmanager
def _outlined(op: Operation, module: Operation) -> Iterator[tuple[Operation, list[Argument]]]:
    """Give a function that has only a copy of the op, and its arguments."""
    holder: Any = op
    while ir.name_of(holder) != "func.func":
        holder = holder.parent_op()
    name = ir.get(op, "kernel", [f"{ir.get(holder, 'sym_name')}_kernel"])[-1]
    if is_optional(op):
        _refuse_effects_in_order(op)
    function = outlining.function_for(op, name)
    ir.body_of(module).add_op(function)  # From there it finds what it calls.
    try:
        memref_simplification.simplify_function(function)
        launches.refuse_ids_outside_launches(function)
        names = [f"arg{each.index}" for each in ir.body_of(function).args]
        yield function, signature.describe(function, names, ir.body_of(function).arg_types)
    finally:
        ir.detach(function)


def _box_scalars(launch: Operation) -> None:
    """Put each scalar argument in a buffer, an index as 32 bits, as MLIR's SPIR-V takes it."""
    first = sum(ir.get(launch, "operandSegmentSizes")[:11])
    for position, value in enumerate(launches.arguments_of(launch), first):
        if not ir.is_memref(value):
            if str(value.type) == "index":
                value = _in_32_bits(value, launch)
            box = ir.allocate_before(launch, value.type)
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
    fits = ir.compare_before(launch, "eq", *sides)
    message = '"an index argument does not fit in the 32 bits that it has in a kernel"'
    ir.insert_before(launch, ir.create("cf.assert", [fits], (), {"msg": message}))
    return narrow
