"""Pointers in a JSON value. A string gives the array to point to, as in {"y": "4xf32", "n": 4}."""

import json
from typing import Any, NamedTuple

from vkrun.runtime.arguments.parameters import Parameter, parameter_of
from vkrun.runtime.kernels.kernel import Kernel
from vkrun.runtime.kernels.launchable import Runnable
from vkrun.spirv.analysis.addresses import target_of
from vkrun.spirv.interface import Array, Member, Scalar, Struct, Type

KeyPath = tuple[str | int, ...]  # The keys and the positions that lead into a value.


class BlockPointer(NamedTuple):
    """A pointer that was given a target. Its parameter is named for its path, as in `rows.1`."""

    parameter: Parameter
    path: KeyPath
    text: str


def take_pointers(
    kernel: Runnable, layout: Type, text: str, start: KeyPath
) -> tuple[str, list[BlockPointer]]:
    """Return the text with 0 in place of each pointer that has a target, and those pointers."""
    found: list[BlockPointer] = []
    if not (isinstance(kernel, Kernel) and kernel.program.uses_addresses and '"' in text):
        return text, found

    def without_pointers(inner: Type, value: Any, path: KeyPath) -> Any:
        if isinstance(inner, Scalar) and inner.pointee and isinstance(value, str):
            name = ".".join(map(str, path))
            target = target_of(kernel.program.analysis, name, Member(name, 0, inner))
            found.append(BlockPointer(parameter_of(target), path, value))
            return 0
        if isinstance(inner, Array) and isinstance(value, list):
            return [without_pointers(inner.element, x, (*path, n)) for n, x in enumerate(value)]
        if isinstance(inner, Struct) and isinstance(value, dict):
            for key, member in zip(inner.keys, inner.members, strict=True):
                if key in value:
                    value[key] = without_pointers(member.type, value[key], (*path, key))
        return value

    try:
        remaining = without_pointers(layout, json.loads(text), start)
    except (ValueError, RecursionError):
        return text, []  # The parser of values says what is wrong.
    return json.dumps(remaining) if found else text, found
