"""The syntax that names an argument or a constant: ARG:VALUE and NAME=VALUE."""

import re
from collections.abc import Sequence

from vkrun.base.errors import InputError, printable, quoted
from vkrun.runtime.arguments.parameters import Parameter

_PREFIX = re.compile(r"\s*(\$[\w-]+(?:\[\d+:\d+\])?|[^\s:=@{\[$,]+)\s*:(.*)", re.DOTALL)


def split_prefix(text: str) -> tuple[str | None, str]:
    """Return the two parts of `ARG:VALUE`. The first is None for a plain VALUE."""
    match = _PREFIX.fullmatch(text)
    return (match[1], match[2]) if match else (None, text)


def find_argument(key: str, parameters: Sequence[Parameter]) -> int:
    """Return the index of the parameter that `key` names: a position, SET.BINDING or a name."""
    matches = arguments_named(key, parameters)
    if len(matches) > 1:
        raise InputError(f"{quoted(key)} names the arguments {matches}: use a position")
    return matches[0]


def arguments_named(key: str, parameters: Sequence[Parameter]) -> list[int]:
    """Return the index of each parameter that `key` names, or raise if there is none."""
    if key.isascii() and key.isdecimal() and len(key) < 10 and int(key) < len(parameters):
        return [int(key)]
    matches = [i for i, parameter in enumerate(parameters) if key == parameter.name] or [
        i for i, parameter in enumerate(parameters) if key in _other_names(parameter)
    ]
    if matches:  # A block with only a pointer in it has that pointer's name too.
        return [i for i in matches if parameters[i].is_pointer] or matches
    known = ", ".join(
        f"{i} ({printable(p.name)})" if p.name else str(i) for i, p in enumerate(parameters)
    )
    raise InputError(f"the kernel has no argument {quoted(key[:40])}; it has: {known or 'none'}")


def _other_names(parameter: Parameter) -> tuple[str, ...]:
    binding = parameter.binding
    return (*binding.names, f"{binding.set}.{binding.binding}") if binding else ()


def assignments(texts: Sequence[str], flag: str) -> dict[str, str]:
    """Return the value of each `NAME=VALUE` by its name. Errors name `flag`."""
    pairs: dict[str, str] = {}
    for text in texts:
        name, equals, value = (part.strip() for part in text.partition("="))
        if not (name and equals):
            raise InputError(f"{flag} takes NAME=VALUE; got {quoted(text[:40])}")
        if name in pairs:
            raise InputError(f"{flag} gives {quoted(name)} twice")
        pairs[name] = value
    return pairs
