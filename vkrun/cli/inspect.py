"""Describe a kernel's interface, and give a command line to start from. It needs no device."""

import argparse
import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vkrun.api.reflection import compiled_for_any_device, reflect_source
from vkrun.base.errors import counted, printable, quoted
from vkrun.cli import console, flags, suggestion
from vkrun.compilers import languages
from vkrun.devtools.process.isolation import isolated
from vkrun.executable.function import Executable
from vkrun.runtime.functions.signature import CallingConvention, FunctionType
from vkrun.spirv.interface import Array, Binding, EntryPoint, Reflection, Struct
from vkrun.spirv.kernel import choose_entry
from vkrun.values.formatter import strict_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "example:\n  vkrun inspect add.spv --json"
    parser.add_argument("kernel", help=flags.KERNEL_HELP)
    flags.add_source_flags(parser)
    parser.add_argument("--entry", metavar="NAME", help="describe only this entry point")
    parser.add_argument("--json", action="store_true", help="print the description as JSON")


def main(arguments: argparse.Namespace) -> int:
    kernel = flags.kernel_from(arguments, arguments.kernel)
    return isolated(functools.partial(_inspect, kernel, arguments))


def _inspect(kernel: str, arguments: argparse.Namespace) -> int:
    options = flags.options_from(arguments)
    if languages.is_model(kernel):
        return _inspect_model(kernel, arguments)
    reflection = reflect_source(kernel, options)
    entries, functions = reflection.entry_points, []
    if languages.is_mlir(kernel):
        compiled = compiled_for_any_device(kernel, options)
        functions = [compiled] if isinstance(compiled, Executable) else []
    elif arguments.entry:
        entries = (choose_entry(reflection, arguments.entry),)
    if arguments.json:
        listed = {"functions": [*map(_function_json, functions)]} if functions else {}
        console.emit_json(strict_json(listed | _as_json(reflection, entries)))
        return 0
    lines = [
        *(f"{_signature_line(each)}\n" for each in functions),
        *_module_lines(reflection),
        *(line for entry in entries for line in _entry_lines(entry)),
    ]
    first = entries[0] if entries else None  # An MLIR function may launch nothing.
    command = suggestion.command(kernel, arguments, first, len(reflection.entry_points) > 1)
    console.emit("\n".join([*lines, "", "To start from:", f"  {command}"]))
    return 0


def _inspect_model(path: str, arguments: argparse.Namespace) -> int:
    """Describe the functions of a model file. It reads all of the file, so any damage shows."""
    from vkrun.api.model_files import executable_for
    from vkrun.executable.model_file import ModelFile

    options = flags.options_from(arguments)
    with ModelFile(path) as model:
        names = [arguments.entry] if arguments.entry else model.functions
        functions = [executable_for(model, None, replace(options, entry=x)) for x in names]
        variants, nbytes = [model.variants_of(name) for name in names], model.check_weights()
    if arguments.json:
        described = [
            _function_json(function) | {"variants": [each._asdict() for each in own]}
            for function, own in zip(functions, variants, strict=True)
        ]
        console.emit_json({"functions": described, "weight_bytes": nbytes})
        return 0
    lines = [*map(_signature_line, functions), f"\nweights: {counted(nbytes, 'byte')}"]
    for variant in itertools.chain(*variants):
        use = (
            f"compiled for {variant.device}"
            if variant.device
            else f"for any {variant.target.upper()}"
        )
        needs = f", with {', '.join(variant.features)}" * bool(variant.features)
        lines.append(printable(f"{variant.function} {use}{needs}"))
    arguments.entry = arguments.entry or (names[0] if names[1:] else None)
    command = suggestion.command(path, arguments, None, several=False)
    console.emit("\n".join([*lines, "", "To start from:", f"  {command}"]))
    return 0


def _type_of(function: Executable) -> FunctionType:
    return CallingConvention(function.name, function.signature, (), ()).function_type()


def _signature_line(function: Executable) -> str:
    return printable(f"{function.name}{_type_of(function)}")


def _function_json(function: Executable) -> dict[str, Any]:
    sides = _type_of(function)._asdict().items()
    return {"name": function.name, **{key: [x._asdict() for x in side] for key, side in sides}}


def _module_lines(reflection: Reflection) -> Iterator[str]:
    yield "SPIR-V {}.{}".format(*reflection.version)
    yield f"capabilities: {', '.join(reflection.capabilities)}"
    if reflection.extensions:
        yield f"extensions: {printable(', '.join(reflection.extensions))}"
    for constant in reflection.spec_constants:
        name = f" {quoted(constant.name)}" if constant.name else ""
        yield f"specialization constant {constant.id}{name}: {constant.type} = {constant.value}"


def _entry_lines(entry: EntryPoint) -> Iterator[str]:
    yield f"\nentry point {quoted(entry.name)}"
    yield f"  local size: {' x '.join(map(str, entry.local_size))}"
    if entry.workgroup_bytes:
        yield f"  workgroup memory: {counted(entry.workgroup_bytes, 'byte')}"
    for matrix in entry.cooperative_matrices:
        yield f"  cooperative matrices: {matrix}"
    for binding in entry.bindings:
        name = f" {quoted(binding.name)}" if binding.name else ""
        kind = binding.kind + ("" if binding.array_size == 1 else f"[{binding.array_size or ''}]")
        details = [kind, "unused" if binding.access == "none" else binding.access]
        if binding.block and len(binding.block.members) == 1:
            details.append(str(binding.block))
        if binding.image:
            details.append(str(binding.image))
        if binding.min_size:
            details.append(f"at least {counted(binding.min_size, 'byte')}")
        yield f"  set {binding.set} binding {binding.binding}{name}: {', '.join(details)}"
        if binding.block and len(binding.block.members) > 1:
            yield from _member_lines(binding.block)
    if entry.push_constants:
        yield f"  push constants: {counted(entry.push_constant_bytes, 'byte')}"
        yield from _member_lines(entry.push_constants)
    for pointer in entry.pointers:
        yield f"  pointer {quoted(pointer.name or '')}: {pointer.access}, {pointer.block}"


def _member_lines(block: Struct) -> Iterator[str]:
    for key, member in zip(block.keys, block.members, strict=True):
        yield f"    offset {member.offset}: {printable(key)}: {member.type}"


def _as_json(reflection: Reflection, entries: tuple[EntryPoint, ...]) -> dict[str, Any]:
    return {
        "spirv_version": "{}.{}".format(*reflection.version),
        "capabilities": reflection.capabilities,
        "extensions": reflection.extensions,
        "spec_constants": [
            {"id": c.id, "name": c.name, "type": c.type.name, "default": c.value}
            for c in reflection.spec_constants
        ],
        "entry_points": [
            {
                "name": entry.name,
                "local_size": entry.local_size,
                "workgroup_bytes": entry.workgroup_bytes,
                "push_constant_bytes": entry.push_constant_bytes,
                "push_constants": _members_json(entry.push_constants),
                "bindings": [_binding_json(binding) for binding in entry.bindings],
                "pointers": [_binding_json(pointer) for pointer in entry.pointers],
            }
            for entry in entries
        ],
    }


def _binding_json(binding: Binding) -> dict[str, Any]:
    keys = "set", "binding", "name", "kind", "access", "array_size", "element", "min_size"
    described = {key: getattr(binding, key) for key in keys}
    if image := binding.image:
        described["image"] = {
            **image._asdict(),
            "format": image.format and image.format.vulkan_name,
        }
    return described | {"members": _members_json(binding.block)}


def _members_json(block: Struct | None) -> list[dict[str, Any]]:
    described = []
    for name, offset, layout in block.members if block else ():
        member: dict[str, Any] = {"name": name, "offset": offset, "type": str(layout)}
        if isinstance(layout, Array):
            member["stride"] = layout.stride
        while isinstance(layout, Array):
            layout = layout.element
        if isinstance(layout, Struct):
            member["members"] = _members_json(layout)
        described.append(member)
    return described
