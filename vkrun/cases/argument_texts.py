"""Matching the texts of a step's `args` and `push` to the parameters of its kernel."""

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeGuard

from vkrun.base.errors import InputError, KernelWarning
from vkrun.cases.argument_names import arguments_named, assignments, find_argument, split_prefix
from vkrun.cases.block_pointers import KeyPath, take_pointers
from vkrun.cases.case import ADDRESS_MARK, Step
from vkrun.runtime.arguments.parameters import Parameter, label, parameters_for
from vkrun.runtime.kernels.kernel import Kernel
from vkrun.runtime.kernels.launchable import Runnable
from vkrun.spirv.interface import Struct, Type, has_pointer

if TYPE_CHECKING:
    from vkrun.runtime.functions.mlir_function import MlirFunction


def is_function(kernel: Runnable) -> TypeGuard["MlirFunction"]:
    """Return whether it is an MLIR function, without the cost of importing that class."""
    return not isinstance(kernel, Kernel)


class ArgumentTexts:
    """The parameters of one launch, and the text that was given for each.

    The bindings come first, then the pointers among the push constants, and then the pointers
    that stand inside a block or a push constant.
    """

    def __init__(self, step: Step, kernel: Runnable) -> None:
        layout = kernel.push_constants
        bound, texts = _match_bindings(step.args, kernel)
        names = {str(n): key for n, key in enumerate(layout.keys)} if layout else {}
        self.push = {names.get(k, k): x for k, x in assignments(step.push, "--push").items()}
        pointers = [x for x in kernel.parameters if x.is_pointer and self._has_target(x, layout)]
        self.parameters = bound + pointers
        self.texts = [*texts, *(self.push.pop(x.name or "") for x in pointers)]
        # By the position of a nested pointer: that of the block which holds it, or None for the
        # push constants, and the path to it from there.
        self.nested: dict[int, tuple[int | None, KeyPath]] = {}

        def without_pointers(holder: int | None, inner: Type, text: str, path: KeyPath = ()) -> str:
            remaining, inside = take_pointers(kernel, inner, text, path)
            for pointer in inside:
                self.nested[len(self.texts)] = holder, pointer.path
                self.parameters.append(pointer.parameter)
                self.texts.append(pointer.text)
            return remaining

        for index, (parameter, text) in enumerate(zip(bound, texts, strict=True)):
            if text and parameter.binding and parameter.binding.block:
                self.texts[index] = without_pointers(index, parameter.binding.block, text)
        for key, member in zip(layout.keys, layout.members, strict=True) if layout else ():
            if key in self.push:
                self.push[key] = without_pointers(None, member.type, self.push[key], (key,))

    def _has_target(self, pointer: Parameter, layout: Struct | None) -> bool:
        """Return whether a pointer is given memory. A plain address loses its mark, and stays."""
        name = pointer.name or ""
        if name not in self.push or layout is None:
            return False
        if self.push[name].startswith(ADDRESS_MARK):
            self.push[name] = self.push[name].removeprefix(ADDRESS_MARK)
            return False
        is_integer = not has_pointer(layout.members[layout.keys.index(name)].type)
        return not (
            is_integer and re.fullmatch(r"[-+]?(0[xX][0-9a-fA-F]+|[0-9]+)", self.push[name])
        )


def sized_for(kernel: Runnable, args: Sequence[str]) -> Runnable:
    """Return a kernel with several arrays without a size, sized by how often `args` names each."""
    if not (isinstance(kernel, Kernel) and kernel.has_several_open_arrays):
        return kernel
    keys = [key for key, _ in map(split_prefix, args) if key and not key.isdecimal()]
    named = Counter(
        kernel.parameters[find_argument(key, kernel.parameters)].binding for key in keys
    )
    return kernel.with_array_sizes(named) if named else kernel


def _match_bindings(
    args: Sequence[str], kernel: Runnable
) -> tuple[list[Parameter], list[str | None]]:
    """Return the parameters that are no pointers, and their texts. An unused one may have none."""
    bound = [each for each in kernel.parameters if not each.is_pointer]
    args = _without_dropped(args, bound)
    if is_function(kernel):
        args = _with_results(args, bound, kernel.runner.convention.input_count)
    are_named = any(split_prefix(text)[0] for text in args)
    used = sum(each.is_used for each in bound)
    lacks_only_the_end = not any(each.is_used for each in bound[len(args) :])
    if not (len(args) < len(bound) and (are_named or len(args) == used or lacks_only_the_end)):
        bound = parameters_for(kernel.name, bound, len(args))
    return bound, _in_order(args, bound)


def _in_order(texts: Sequence[str], parameters: Sequence[Parameter]) -> list[str | None]:
    """Return one text for each parameter: named ones in their places, the others in the gaps.

    If there are too few, the parameters that the kernel never uses get None.
    """
    named: dict[int, str] = {}
    plain = []
    for key, value in map(split_prefix, texts):
        if key is None:
            plain.append(value)
            continue
        # The name of an array of buffers stands for its next item.
        indices = arguments_named(key, parameters)
        if len({parameters[n].binding for n in indices}) > 1 or not parameters[indices[0]].binding:
            indices = [find_argument(key, parameters)]
        index = next((n for n in indices if n not in named), indices[0])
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


def _with_results(texts: Sequence[str], parameters: Sequence[Parameter], inputs: int) -> list[str]:
    """Add `_` for each result of an MLIR function that has been given no value."""
    keys = [split_prefix(text)[0] for text in texts]
    named = {find_argument(key, parameters) for key in keys if key is not None}
    lacking = [index for index in range(len(parameters)) if index not in named][keys.count(None) :]
    return [*texts, *(f"{index}:_" for index in lacking if index >= inputs)]


def _without_dropped(texts: Sequence[str], parameters: Sequence[Parameter]) -> list[str]:
    """Drop, with a warning, the values of bindings that an optimiser has removed as unused."""
    places = {f"{x.binding.set}.{x.binding.binding}" for x in parameters if x.binding}
    kept = []
    for text in texts:
        key = split_prefix(text)[0] or ""
        is_unknown_place = re.fullmatch(r"[0-9]+\.[0-9]+", key) and key not in places
        if is_unknown_place and all(x.binding for x in parameters):
            message = f"the kernel has no binding {key}, so its value is ignored"
            warnings.warn(message, KernelWarning, stacklevel=2)
        else:
            kept.append(text)
    return kept
