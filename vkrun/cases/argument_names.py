"""ARG: how a user names an argument."""

import re
import warnings
from collections.abc import Sequence

from vkrun.base.errors import InputError, KernelWarning, printable, quoted
from vkrun.runtime.arguments.parameters import Parameter, label

_PREFIX = re.compile(r"\s*(\$[\w-]+(?:\[\d+:\d+\])?|[^\s:=@{\[$,]+)\s*:(.*)", re.DOTALL)


def split_prefix(text: str) -> tuple[str | None, str]:
    """`ARG:VALUE` as its two parts; the first is None for a plain VALUE."""
    match = _PREFIX.fullmatch(text)
    return (match[1], match[2]) if match else (None, text)


def find_argument(key: str, parameters: Sequence[Parameter]) -> int:
    """By position, by SET.BINDING or by name."""
    if key.isascii() and key.isdecimal() and len(key) < 10 and int(key) < len(parameters):
        return int(key)
    matches = [i for i, parameter in enumerate(parameters) if key == parameter.name] or [
        i for i, parameter in enumerate(parameters) if key in _other_names(parameter)
    ]
    # A block with only a pointer in it has that pointer's name too.
    matches = [i for i in matches if parameters[i].is_pointer] or matches
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise InputError(f"{quoted(key)} names the arguments {matches}: use a position")
    known = ", ".join(
        f"{i} ({printable(p.name)})" if p.name else str(i) for i, p in enumerate(parameters)
    )
    raise InputError(f"the kernel has no argument {quoted(key[:40])}; it has: {known or 'none'}")


def _other_names(parameter: Parameter) -> tuple[str, ...]:
    binding = parameter.binding
    return (*binding.names, f"{binding.set}.{binding.binding}") if binding else ()


def in_order(texts: Sequence[str], parameters: Sequence[Parameter]) -> list[str | None]:
    """One value for each parameter: the named ones in their places, and the rest in the gaps.

    If there are too few, those that the kernel never uses get None.
    """
    named: dict[int, str] = {}
    plain = []
    for key, value in map(split_prefix, texts):
        if key is None:
            plain.append(value)
            continue
        index = find_argument(key, parameters)
        if index in named:
            raise InputError(f"{label(index, parameters[index])} is given twice")
        named[index] = value
    gaps = [index for index in range(len(parameters)) if index not in named]
    if len(plain) < len(gaps):
        used = [index for index in gaps if parameters[index].is_used]
        lacks_only_the_end = not set(gaps[len(plain) :]) & set(used)
        gaps = gaps[: len(plain)] if lacks_only_the_end else used
        if len(plain) > len(gaps):
            raise InputError("some unused bindings have no value: name the arguments, as in x:1,2")
    if len(plain) < len(gaps):
        raise InputError(f"{label(gaps[len(plain)], parameters[gaps[len(plain)]])} has no value")
    values = named | dict(zip(gaps, plain, strict=True))
    return [values.get(index) for index in range(len(parameters))]


def with_results(texts: Sequence[str], parameters: Sequence[Parameter], inputs: int) -> list[str]:
    """Add `_` for each result of an MLIR function that has been given no value."""
    keys = [split_prefix(text)[0] for text in texts]
    named = {find_argument(key, parameters) for key in keys if key is not None}
    lacking = [index for index in range(len(parameters)) if index not in named][keys.count(None) :]
    return [*texts, *(f"{index}:_" for index in lacking if index >= inputs)]


def without_dropped(texts: Sequence[str], parameters: Sequence[Parameter]) -> list[str]:
    """An optimiser removes the bindings that a kernel never uses, so their values may be left."""
    places = {f"{x.binding.set}.{x.binding.binding}" for x in parameters if x.binding}
    kept = []
    for text in texts:
        key = split_prefix(text)[0] or ""
        if (
            re.fullmatch(r"[0-9]+\.[0-9]+", key)
            and key not in places
            and all(x.binding for x in parameters)
        ):
            warnings.warn(
                f"the kernel has no binding {key}, so its value is ignored",
                KernelWarning,
                stacklevel=2,
            )
        else:
            kept.append(text)
    return kept


def assignments(texts: Sequence[str], flag: str) -> dict[str, str]:
    """`NAME=V` pairs."""
    pairs: dict[str, str] = {}
    for text in texts:
        name, equals, value = (part.strip() for part in text.partition("="))
        if not (name and equals):
            raise InputError(f"{flag} takes NAME=VALUE; got {quoted(text[:40])}")
        if name in pairs:
            raise InputError(f"{flag} gives {quoted(name)} twice")
        pairs[name] = value
    return pairs
