"""What a caller may give as a kernel's source, and beside it."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from vkrun.base import files
from vkrun.compilers.languages import CompileFlags
from vkrun.runtime.launch.program import Spec

Source = files.Path | bytes | bytearray | memoryview
Samplers = Mapping[Any, str] | str
NO_FLAGS = CompileFlags()


class LoadSettings(NamedTuple):
    """All that `load` takes beside the source and the device."""

    entry: str | None = None
    spec: Spec | None = None
    flags: CompileFlags = NO_FLAGS
    samplers: Samplers | None = None
    subgroup_size: int | None = None
    fast_math: bool = False
    pipeline: str | None = None
    dump_ir: files.Path | None = None
    source_lines: bool = False
    tune: bool | float = False
    is_exported: bool = False  # Whether others will launch the modules, and not vkrun's own steps.
    keeps_split_defaults: bool = False  # For stored cases: see `cases.migration`.


def name_of(source: Source) -> str | None:
    return files.shown(source) if isinstance(source, (str, os.PathLike)) else None
