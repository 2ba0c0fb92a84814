"""Pointers inside a block, whose targets are written in its JSON: {"y": "4xf32", "n": 4}."""

import json
from typing import NamedTuple

from vkrun.runtime.kernel import Kernel
from vkrun.runtime.launchable import Runnable
from vkrun.runtime.parameters import Parameter
from vkrun.runtime.program import parameter_of
from vkrun.spirv.analysis.addresses import target_of
from vkrun.spirv.interface import Scalar


class BlockPointer(NamedTuple):
    """One such pointer. Its parameter has the name of its member."""

    parameter: Parameter
    text: str


def take_pointers(
    kernel: Runnable, parameter: Parameter, text: str
) -> tuple[str, list[BlockPointer]]:
    """The text with a 0 for each pointer that is given a value, and those pointers."""
    block = parameter.binding and parameter.binding.block
    if not (isinstance(kernel, Kernel) and block and text.lstrip().startswith("{")):
        return text, []
    try:
        members, found = json.loads(text), []
    except (ValueError, RecursionError):
        return text, []  # The parser of values says what is wrong.
    for key, member in zip(block.keys, block.members, strict=True):
        is_pointer = isinstance(member.type, Scalar) and member.type.pointee
        if is_pointer and isinstance(members.get(key), str):
            target = target_of(kernel._program.analysis, key, member)
            found.append(BlockPointer(parameter_of(target), members[key]))
            members[key] = 0
    return json.dumps(members) if found else text, found
