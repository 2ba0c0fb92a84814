"""Choosing the entry point, and reading its arguments."""

import itertools
import re
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from xdsl.dialects import builtin
from xdsl.ir import Attribute, Operation

from vkrun.base.errors import InputError, quoted
from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.ir import memrefs
from vkrun.executable.function import EIGHT_BIT_FLOATS, Argument, Result

_ELEMENTS = ["i1", "i8", "i16", "i32", "i64", "index", "f16", "bf16", "f32", "f64"]
# Attributes of a function, which an importer may set.
UNSIGNED = "vkrun.unsigned"  # For each input and then each result, 1 or 0.
NAMES = "vkrun.names"  # Those of its inputs.


class EntrySignature(NamedTuple):
    """The arguments of a call: those of the entry point, then one for each trailing result."""

    names: list[str]
    types: list[Attribute]  # As written, so a tensor is still a tensor.
    results: list[Result]  # Where each result goes. Their sizes are left empty.
    unsigned: set[int]  # The arguments whose integers the source declares to have no sign.

    def tensor_results(self) -> list[Result]:
        """Return the results that are tensors, with those that are written in place last."""
        found = [x for x in self.results if isinstance(self.types[x.argument], builtin.TensorType)]
        return sorted(found, key=lambda each: each.is_in_place)


def host_main(module: Operation) -> Operation | None:
    """Return `@main` if it is a host program: it takes nothing, and gives at most a number."""
    for op in ir.children_of(module):
        if ir.name_of(op) == "llvm.func" and ir.get(op, "sym_name") == "main":
            return op
        if ir.name_of(op) == "func.func" and ir.get(op, "sym_name") == "main":
            type_ = ir.get(op, "function_type")
            results = ", ".join(map(str, type_.outputs))
            if not type_.inputs.data and results in ("", "i32", "i64", "f32"):
                return op
    return None


def has_function(module: Operation, entry: str | None) -> bool:
    return any(
        op.regions[0].blocks and entry in (None, ir.get(op, "sym_name"))
        for op in ir.children_of(module)
        if ir.name_of(op) == "func.func"
    )


def public_names(module: Operation) -> list[str]:
    """Return the names of the public functions, or if there are none, those of the kernels."""
    functions, kernels = _functions_and_kernels(module)
    public = [op for op in functions if ir.get(op, "sym_visibility") != "private"]
    return [ir.get(op, "sym_name") for op in public or kernels]


def _functions_and_kernels(module: Operation) -> tuple[list[Operation], list[Operation]]:
    functions = [
        op
        for op in ir.children_of(module)
        if ir.name_of(op) == "func.func" and op.regions[0].blocks
    ]
    others = (op for op in ir.children_of(module) if ir.name_of(op) != "func.func")
    kernels = [x for op in others for x in ir.find(op, "gpu.func") if ir.get(x, "gpu.kernel")]
    return functions, kernels


def choose_entry(module: Operation, entry: str | None, file: str) -> Operation:
    """Return the function or the kernel of a name, or with None the only one that nothing calls."""
    functions, kernels = _functions_and_kernels(module)
    everything: list[Operation] = functions + kernels
    found: list[Operation]
    if entry is not None:
        found = [op for op in everything if ir.get(op, "sym_name") == entry]
    else:
        calls = ir.find(module, "func.call") if everything[1:] else ()  # A model is long.
        called = {ir.get(op, "callee")[0] for op in calls}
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
    """Return the arguments' names, from the source. MLIR drops names, but keeps their places."""
    given = ir.get(function, NAMES)
    if isinstance(given, list) and len(given) == len(ir.body_of(function).args):
        return [re.sub(r"[^\w.]", "_", str(name)) for name in given]
    lines, names = source.encode().split(b"\n"), []
    for argument in ir.body_of(function).args[: len(ir.get(function, "function_type").inputs)]:
        place, text = argument.location, ""
        if isinstance(place, builtin.FileLineColLoc) and 0 < place.line.data <= len(lines):
            text = lines[place.line.data - 1][place.column.data - 1 :].decode(errors="replace")
        text = text[1:] if text.startswith("%") else ""  # A pass may have made the argument.
        name = "".join(itertools.takewhile(lambda x: x.isalnum() or x in "_$.-", text))
        names.append(name if name and not name[0].isdigit() else f"arg{argument.index}")
    return names


def note_unsigned(function: Operation) -> None:
    """Record which inputs and results are unsigned, by their types or by IREE's attribute."""
    type_, flags = ir.get(function, "function_type"), []
    for types, key in (type_.inputs, "arg_attrs"), (type_.outputs, "res_attrs"):
        given = [each.data.get("iree.abi.encoding") for each in ir.get(function, key, ())]
        for own, encoded in itertools.zip_longest(types, given):
            flags.append(int(ir.element_of(encoded or own).startswith("ui")))
    if any(flags):
        function.attributes[UNSIGNED] = ir.array("i8", flags)


def unsigned_arguments(function: Operation, results: Sequence[Result]) -> set[int]:
    """Return the positions of a call's arguments that `note_unsigned` has found to be unsigned."""
    inputs = range(len(ir.get(function, "function_type").inputs))
    positions = [*inputs, *(each.argument for each in results)]
    return {*itertools.compress(positions, ir.get(function, UNSIGNED, ()))}


def describe(
    function: Operation, names: Sequence[str], types: Sequence[Any], unsigned: Container[int] = ()
) -> list[Argument]:
    arguments = []
    for number, (name, type_) in enumerate(zip(names, types, strict=False)):
        element, is_tensor = ir.element_of(type_), isinstance(type_, builtin.TensorType)
        is_array = is_tensor or isinstance(type_, builtin.MemRefType)
        encoding = f"u{element}" if number in unsigned and element in _ELEMENTS[1:5] else ""
        if element in EIGHT_BIT_FLOATS and is_array:
            element, encoding = "i8", element
        if element not in _ELEMENTS:
            raise ir.refusal(function, f"the argument %{name} cannot have the type {type_}")
        shape: list[int | None] | None = [*ir.shape_of(type_)] if str(type_) != element else None
        if is_array:
            sizes = (*type_.get_shape(), *ir.shape_of(type_.element_type))
            shape = [None if size == ir.DYNAMIC else size for size in sizes]
            if not memrefs.is_contiguous(function, type_):
                # A strided memref is passed as the flat array that it is a view of.
                shape = [memrefs.scalar_count(function, type_)]
                if shape == [None]:
                    raise ir.refusal(function, f"%{name} has a dynamic shape and is not contiguous")
        is_complex = "complex<" in str(type_)
        arguments.append(Argument(name, element, shape, is_tensor, encoding, is_complex))
    return arguments
