"""Describe a kernel's interface, and give a command line to start from. It needs no device."""

import argparse
import functools
import json
import shlex
from collections.abc import Iterator
from typing import Any

from vkrun import api
from vkrun.base.errors import counted, printable, quoted
from vkrun.cli import console
from vkrun.compilers import shaders
from vkrun.devtools.isolation import isolated
from vkrun.runtime.program import choose_entry, parameter_of
from vkrun.spirv.interface import (
    Array,
    Binding,
    EntryPoint,
    Reflection,
    Scalar,
    Struct,
    Type,
    scalar_bytes,
)
from vkrun.values.formatting import strict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "example:\n  vkrun inspect add.spv --json"
    parser.add_argument("kernel", help="a .spv, .spvasm, .comp, .glsl or .mlir file")
    parser.add_argument("--entry", metavar="NAME", help="describe only this entry point")
    parser.add_argument("--json", action="store_true", help="print the description as JSON")


def main(arguments: argparse.Namespace) -> int:
    return isolated(functools.partial(_inspect, arguments))


def _inspect(arguments: argparse.Namespace) -> int:
    reflection = api.reflect(arguments.kernel)
    entries = reflection.entry_points
    if arguments.entry:
        entries = (choose_entry(reflection, arguments.entry),)
    if arguments.json:
        console.emit_json(strict(_as_json(reflection, entries)))
        return 0
    lines = [
        *_module_lines(reflection),
        *(line for entry in entries for line in _entry_lines(entry)),
    ]
    command = _command(arguments.kernel, entries[0], len(reflection.entry_points) > 1)
    console.emit("\n".join([*lines, "", "To start from:", f"  {command}"]))
    return 0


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
        if binding.min_size:
            details.append(f"at least {counted(binding.min_size, 'byte')}")
        yield f"  set {binding.set} binding {binding.binding}{name}: {', '.join(details)}"
        if binding.block and len(binding.block.members) > 1:
            yield from _member_lines(binding.block)
    if entry.push_constants:
        yield f"  push constants: {counted(entry.push_constant_bytes, 'byte')}"
        yield from _member_lines(entry.push_constants)


def _member_lines(block: Struct) -> Iterator[str]:
    for key, member in zip(block.keys, block.members, strict=True):
        yield f"    offset {member.offset}: {printable(key)}: {member.type}"


def _command(path: str, entry: EntryPoint, several: bool) -> str:
    """A command to paste. A name from the module goes into it only if that is a plain word."""
    words = ["vkrun", path]
    if shaders.is_mlir(path):
        return f"{shlex.join(words)} --args VALUE...   # one for each argument; _ is zeros"
    if several:
        words += ["--entry", entry.name if _is_plain(entry.name) else "NAME"]
    invocations = entry.local_size[0] * entry.local_size[1] * entry.local_size[2]
    values = [
        value
        for binding in entry.bindings
        if binding.block
        for value in [_value(binding, invocations)] * min(binding.array_size or 1, 64)
    ]
    words += ["--args", *values] * bool(values)
    block = entry.push_constants
    for position, member in enumerate(block.members if block else ()):
        key = member.name if member.name and _is_plain(member.name) else position
        words += ["--push", f"{key}={json.dumps(_ones(member.type), separators=(',', ':'))}"]
    return printable(shlex.join([*words, "--grid", "1"]))


def _is_plain(name: str) -> bool:
    return name.isascii() and name.isidentifier()


def _value(binding: Binding, invocations: int) -> str:
    parameter = parameter_of(binding)
    if not binding.stride and not (parameter.shape and binding.read):
        return "_"
    size = binding.min_size + binding.stride * invocations
    if binding.element is None:
        return f"{size}xu8"
    fill = "=random" if binding.read and "f" in binding.element else ""
    return f"{-(-size // scalar_bytes(binding.element))}x{binding.element}{fill}"


def _ones(layout: Type) -> Any:
    if isinstance(layout, Scalar):
        return 1
    if isinstance(layout, Struct):
        return [_ones(member.type) for member in layout.members]
    return [_ones(layout.element)] * (layout.length or 0) if layout.size <= 4096 else []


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
            }
            for entry in entries
        ],
    }


def _binding_json(binding: Binding) -> dict[str, Any]:
    keys = "set", "binding", "name", "kind", "access", "array_size", "element", "min_size"
    return {key: getattr(binding, key) for key in keys} | {"members": _members_json(binding.block)}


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
