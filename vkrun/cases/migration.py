"""The meaning that a case of version 1 had when it was stored.

Some of it depends on the kernel, so it is settled once that is loaded.
"""

import dataclasses
import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from vkrun.base import files
from vkrun.cases import paths
from vkrun.cases.argument_names import split_prefix
from vkrun.cases.case import Case, Step
from vkrun.compilers import shaders
from vkrun.compilers.languages import language_of
from vkrun.runtime.arguments import records
from vkrun.runtime.arguments.element_types import DeclaredTypes
from vkrun.runtime.arguments.parameters import Parameter
from vkrun.runtime.launch.program import Program
from vkrun.values import npy, pictures
from vkrun.values.dtypes import name_of
from vkrun.values.file_formats import FORMATS, Format
from vkrun.values.parser import ValueContext, split_type
from vkrun.values.value import Value

if TYPE_CHECKING:
    from vkrun.executable.function import Result

_ONLY_NUMBERS = re.compile(rb"\s*[-+.]?[0-9][-+.0-9eE,;\s]*")


def with_shared_results(case: Case, step: Step, results: Sequence["Result"]) -> Step:
    """Return the step with an argument for each result that version 1 wrote to an input.

    There, any result that updated a tensor had no argument. It now gets the memory of that input.
    """
    trailing = [each for each in results if not each.is_in_place]
    if case.version > 1 or not trailing:
        return step
    kept = [each.argument for each in trailing if each.updates is None]
    moved = {str(old): new for old, new in enumerate(kept, trailing[0].argument)}

    def renumbered(text: str) -> str:
        key, value = split_prefix(text)
        return f"{moved[key]}:{value}" if key in moved else text

    shared = [f"{x.argument}:%{x.updates}" for x in trailing if x.updates is not None]
    return step._replace(
        args=(*map(renumbered, step.args), *shared), expect=(*map(renumbered, step.expect),)
    )


def keeps_its_guessed_grid(case: Case) -> bool:
    """Return whether a case without a grid gets the guess unchecked, as its results assume."""
    return case.version == 1


def has_split_defaults(program: Program) -> bool:
    """Return whether a kernel was loaded with two values for one specialization constant."""
    constants = program.analysis.spec_constants().values()
    return len({(x.id, str(x.value)) for x in constants}) > len({x.id for x in constants})


def means_bytes(case: Case, value: Value, parameter: Parameter, declared: DeclaredTypes) -> bool:
    """Return whether version 1 passed a value as its bytes, where `reinterpret` is needed now.

    It did so with `u8`, with narrow integers for 32-bit ones, with the type of any one member of a
    block, and with short rows for longer vectors.
    """
    if case.version > 1 or (value.layout and value.records is None):
        return False
    array = value.array if value.records is None else value.records
    if array.dtype.names:
        fields = (array.dtype[name].base for name in array.dtype.names)
        return any(field.kind in "biu" and field.itemsize < 4 for field in fields)
    element = name_of(array.dtype)
    lenient = DeclaredTypes(declared.scalars, are_members=False, may_be_packed=True)
    block = parameter.binding.block if parameter.binding and declared.are_members else None
    if not (element == "u8" or lenient.accepts(element)):
        return False
    if block and element != "u8" and records.layout_mismatch(block, array.dtype, array.shape):
        return False
    has_split_rows = block and records.split_rows(block, array.dtype, array.shape)
    return bool(has_split_rows) or not declared.accepts(element)


def context_for_files(case: Case, text: str, context: ValueContext) -> ValueContext:
    """Return the context in which a value's file is read as version 1 read it.

    There, a file of any unknown name was raw bytes unless it held only numbers, and a picture with
    a palette had four channels.
    """
    if case.version > 1 or not (split_type(text)[1] or "").startswith("@"):
        return context
    path = os.path.join(context.folder, *paths.paths_in(text))
    format_ = FORMATS.get(files.suffix_of(path))
    if format_ not in (None, Format.PICTURE) or not os.path.isfile(path):
        return context
    if os.path.getsize(path) > 8 * context.max_bytes:
        return context  # It will be refused unread.
    data = files.read_bytes(path)
    if format_ is Format.PICTURE:
        return context._replace(channels=4) if pictures.has_palette(data) else context
    if data.startswith(npy.MAGIC) or _ONLY_NUMBERS.fullmatch(data):
        return context
    return context._replace(file_format=Format.RAW)


def changes_types(case: Case, step: Step) -> bool:
    """Return whether a step's source has other layouts or types in a later version."""
    path, options = case.path_of(step), case.options_of(step)
    if not options.is_for_version_1 or language_of(path) not in ("hlsl", "slang"):
        return False
    current = dataclasses.replace(options, is_for_version_1=False)
    return shaders.read_spirv(path, options) != shaders.read_spirv(path, current)
