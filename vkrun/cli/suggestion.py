"""A command line that runs a kernel, for a user to start from."""

import argparse
import json
import math
import shlex
from collections.abc import Iterator
from typing import Any

from vkrun.api.reflection import compiled_for_any_device, reflect
from vkrun.base.errors import printable
from vkrun.compilers import languages
from vkrun.compilers.options import Options
from vkrun.executable.programs import HostProgram, SpirvModule
from vkrun.runtime.arguments.parameters import parameter_of
from vkrun.runtime.kernels.complete_call import placeholder
from vkrun.spirv.interface import (
    NO_SET,
    Binding,
    EntryPoint,
    Scalar,
    Struct,
    Type,
    has_pointer,
    scalar_bytes,
)
from vkrun.values.dtypes import type_text

_DYNAMIC_SIZE = 8
_BYTES_FOR_EACH = 256  # What an invocation gets behind a pointer that is inside something else.
_STORED_AS = {"index": "i32", "i1": "u8"}


def command(path: str, flags: argparse.Namespace, entry: EntryPoint | None, several: bool) -> str:
    """Return a command that runs a kernel. It uses only those names that are plain words."""
    words = ["vkrun", flags.kernel]
    for flag, values in [
        ("--language", [flags.language]),
        ("-D", flags.defines or []),
        ("-I", flags.include_dirs or []),
        ("--target-env", [flags.target_env]),
        ("--entry", [flags.entry]),
    ]:
        words += [word for value in values if value for word in (flag, value)]
    if languages.has_functions(path):
        words += _for_mlir(path, flags.entry)
    elif entry:
        if several and not flags.entry:
            words += "--entry", entry.name if _is_plain(entry.name) else "NAME"
        words += _for_kernel(entry)
    return printable(shlex.join(words))


def _for_mlir(path: str, name: str | None) -> Iterator[str]:
    executable = compiled_for_any_device(path, Options(entry=name))
    if isinstance(executable, HostProgram):
        return
    if isinstance(executable, SpirvModule):
        yield from _for_kernel(reflect(executable.code).entry_points[0])
        return
    inputs = executable.signature.arguments[: executable.signature.input_count]
    yield from ["--args"] * bool(inputs)
    for _, element, shape, *_ in inputs:
        sizes = [str(_DYNAMIC_SIZE if size is None else size) for size in shape or ()]
        yield "1" if shape is None else "x".join([*sizes, _STORED_AS.get(element, element)])
    if any(getattr(step, "grid", ()) is None for step in executable.steps):
        yield from ("--grid", "1")


def _for_kernel(entry: EntryPoint) -> Iterator[str]:
    invocations = math.prod(entry.local_size)
    values = [
        _value(binding, invocations)
        for binding in entry.bindings
        if binding.block or binding.image
        for _ in range(binding.array_size or 1)
    ]
    yield from ["--args", *values] * bool(values)
    pointers = {pointer.binding: pointer for pointer in entry.pointers}
    pushed = entry.push_constants.members if entry.push_constants else ()
    names = [x.name for x in pushed]
    # `vkrun compile` pushes dynamic sizes. A binding with just one has that many items here.
    lengths = {f"{x.name}_size0" for x in entry.bindings if f"{x.name}_size1" not in names}
    for position, member in enumerate(pushed):
        key = member.name if member.name and _is_plain(member.name) else position
        if member.offset in pointers:
            value = _value(pointers[member.offset], invocations)
        elif member.name in lengths:
            value = str(invocations)
        else:
            value = _json(member.type, invocations)
        yield from ("--push", f"{key}={value}")
    holders = [
        *(x.block for x in entry.bindings),
        *(x.type for x in pushed if x.offset not in pointers),
    ]
    if any(each and has_pointer(each) for each in holders):
        yield "--reinterpret"  # Such a pointer is given bytes, whatever it points to.
    yield from ("--grid", "1")


def _is_plain(name: str) -> bool:
    return name.isascii() and name.isidentifier()


def _value(binding: Binding, invocations: int) -> str:
    if binding.image:
        return type_text(placeholder(binding, _DYNAMIC_SIZE))
    if binding.block and binding.set != NO_SET and has_pointer(binding.block):
        return _json(binding.block, invocations)
    if not binding.stride and not (parameter_of(binding).shape and binding.read):
        return "_"
    size = binding.min_size + binding.stride * invocations
    if binding.element is None or binding.element == "bool":
        return f"{size}xu8"
    fill = "=random" if binding.read and "f" in binding.element else ""
    return f"{-(-size // scalar_bytes(binding.element))}x{binding.element}{fill}"


def _json(layout: Type, invocations: int) -> str:
    def ones(inner: Type) -> Any:
        if isinstance(inner, Scalar):
            return f"{_BYTES_FOR_EACH * invocations}xu8" if inner.pointee else 1
        if isinstance(inner, Struct):
            return {key: ones(x.type) for key, x in zip(inner.keys, inner.members, strict=True)}
        length = inner.length or invocations * has_pointer(inner)
        return [ones(inner.element)] * length if inner.size <= 4096 else []

    return json.dumps(ones(layout), separators=(",", ":"))
