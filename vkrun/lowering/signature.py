"""Choosing the entry point, and turning its results into arguments."""

import itertools
from collections.abc import Sequence
from typing import Any

from xdsl.dialects import builtin
from xdsl.ir import BlockArgument, Operation, OpResult, SSAValue

from vkrun.errors import InputError, quoted
from vkrun.lowering import ir
from vkrun.lowering.legaliser import views
from vkrun.lowering.program import Argument

_ELEMENTS = ["i1", "i8", "i16", "i32", "i64", "index", "f16", "bf16", "f32", "f64"]
# The operand that an op updates to give its result.
_DESTINATIONS = {
    "tensor.cast": 0,
    "tensor.insert": 1,
    "tensor.insert_slice": 1,
    "vector.transfer_write": 1,
    "linalg.pack": 1,
    "linalg.unpack": 1,
    "bufferization.materialize_in_destination": 1,
}


def host_main(module: Operation) -> Operation | None:
    """A `@main` that takes nothing and gives at most a number is a program, not a function."""
    for op in ir.children_of(module):
        if ir.name_of(op) == "func.func" and ir.get(op, "sym_name") == "main":
            type_ = ir.get(op, "function_type")
            if not type_.inputs.data and [*map(str, type_.outputs)] in (
                [],
                ["i32"],
                ["i64"],
                ["f32"],
            ):
                return op
    return None


def choose_entry(module: Operation, entry: str | None, file: str) -> Operation:
    functions = [
        op
        for op in ir.children_of(module)
        if ir.name_of(op) == "func.func" and op.regions[0].blocks
    ]
    kernels = [
        op for op in module.walk() if ir.name_of(op) == "gpu.func" and ir.get(op, "gpu.kernel")
    ]
    everything: list[Operation] = functions + kernels
    found: list[Operation]
    if entry is not None:
        found = [op for op in everything if ir.get(op, "sym_name") == entry]
    else:
        called = {ir.get(op, "callee")[0] for op in module.walk() if ir.name_of(op) == "func.call"}
        public = [op for op in functions if ir.get(op, "sym_visibility") != "private"]
        found = [op for op in public if ir.get(op, "sym_name") not in called] or kernels
    if len(found) == 1:
        return found[0]
    if not everything:
        raise InputError(f"{file} has no gpu.func kernel and no func.func")
    names = ", ".join(quoted(ir.get(op, "sym_name")) for op in found or everything)
    if entry is not None and not found:
        raise InputError(f"{file} has no entry point {quoted(entry)}; it has {names}")
    raise InputError(f"{file} has the entry points {names}: choose one with --entry")


def names_of(function: Operation, source: str) -> list[str]:
    """MLIR drops the names of values, but says where in the source each argument stands."""
    lines, names = source.encode().split(b"\n"), []
    for argument in ir.body_of(function).args[: len(ir.get(function, "function_type").inputs)]:
        place, text = argument.location, ""
        if isinstance(place, builtin.FileLineColLoc):
            text = lines[place.line.data - 1][place.column.data :].decode(errors="replace")
        name = "".join(itertools.takewhile(lambda x: x.isalnum() or x in "_$.-", text))
        names.append(name if name and not name[0].isdigit() else f"arg{argument.index}")
    return names


def describe(function: Operation, names: Sequence[str]) -> list[Argument]:
    arguments = []
    for name, value in zip(names, ir.body_of(function).args, strict=False):
        type_: Any = value.type
        element = ir.element_of(type_)
        if element not in _ELEMENTS or not (ir.is_memref(value) or str(type_) == element):
            raise ir.refusal(function, f"the argument %{name} cannot have the type {type_}")
        shape: list[int | None] | None = None
        if ir.is_memref(value):
            sizes = (*type_.get_shape(), *ir.shape_of(type_.element_type))
            shape = [None if size == ir.DYNAMIC else size for size in sizes]
            if not views.is_contiguous(function, type_):
                shape = [views.scalar_count(function, type_)]  # The storage that it is a view of.
                if shape == [None]:
                    raise ir.refusal(function, f"%{name} has a dynamic shape and is not contiguous")
        arguments.append(Argument(name, element, shape))
    return arguments


def pass_results_as_arguments(function: Operation, names: list[str]) -> None:
    """Write each result to the argument that it updates, or else to a new one, named in `names`."""
    body = ir.body_of(function)
    terminator: Any = body.last_op
    results = list(terminator.operands)
    tied: dict[int, SSAValue] = {}
    for number, result in enumerate(results):
        origin = _origin(result)
        free = origin in body.args and origin not in tied.values()
        if free and ir.is_array(result) and origin.type == result.type:
            tied[number] = origin
    written = list(tied.values())
    returned: list[SSAValue] = []
    # An untied result may be an argument's old value, so it is saved before any is overwritten.
    for number in sorted(range(len(results)), key=tied.__contains__):
        result, target = results[number], tied.get(number)
        type_: Any = result.type
        if target is None:
            boxed = type_ if ir.is_array(result) else builtin.MemRefType(type_, [])
            target = body.insert_arg(boxed, len(body.args))
            written.append(target)
            names.append("result" if len(results) == 1 else f"result{number}")
        if isinstance(type_, builtin.TensorType):
            op = ir.create("bufferization.materialize_in_destination", [result, target], [type_])
        else:
            op = ir.create(
                "memref.copy" if ir.is_memref(result) else "memref.store", [result, target]
            )
        op.location = terminator.location
        body.insert_op_before(op, terminator)
        returned += op.results
    terminator.operands = returned
    types = [value.type for value in body.args], [value.type for value in returned]
    function.properties["function_type"] = builtin.FunctionType.from_lists(*types)
    # Bufferisation would otherwise use an input as scratch memory.
    flags = (f"{{bufferization.writable = {str(x in written).lower()}}}" for x in body.args)
    function.properties["arg_attrs"] = ir.attribute(f"[{', '.join(flags)}]")
    function.properties.pop("res_attrs", None)
    function.properties.pop("sym_visibility", None)


def _origin(value: SSAValue) -> SSAValue:
    """The value that this one is an updated version of."""
    while isinstance(value, OpResult):
        op, name = value.op, ir.name_of(value.op)
        if name in _DESTINATIONS:
            value = op.operands[_DESTINATIONS[name]]
        elif name.startswith(("linalg.", "scf.for")) and op.operands:
            value = op.operands[value.index - len(op.results)]
        elif name == "func.call" and (
            blocks := ir.lookup(op, ir.get(op, "callee")).regions[0].blocks
        ):
            terminator: Any = blocks[0].last_op
            origin = _origin(terminator.operands[value.index]) if len(blocks) == 1 else value
            if not isinstance(origin, BlockArgument):
                break
            value = op.operands[origin.index]
        else:
            break
    return value
