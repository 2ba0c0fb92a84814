"""The choices with which a kernel is compiled and loaded, as one record."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from vkrun.base import files

Samplers = Mapping[Any, str] | str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """All that is chosen about a kernel, apart from its source and its device.

    Each front end builds one, and it is passed whole down to the compilers. A field is part of the
    key of the compilers' cache, unless it has `compare=False`. Change one with
    `dataclasses.replace`.
    """

    entry: str | None = None  # The entry point, if the source has several.
    subgroup_size: int | None = None  # Required from the driver. For MLIR, emulated if need be.
    source_lines: bool = False  # Whether each kernel must keep its own lines, for the sanitizer.

    # For GLSL, HLSL and Slang.
    defines: tuple[str, ...] = ()  # Each is NAME or NAME=VALUE.
    include_dirs: tuple[str, ...] = ()
    target_env: str | None = None

    # For MLIR.
    fast_math: bool = False  # Whether every op has all the `fastmath` flags.
    pipeline: str | None = None  # The user's passes, which run first.
    is_exported: bool = False  # Whether others will launch the modules, and not vkrun's own steps.
    dump_ir: files.Path | None = dataclasses.field(default=None, compare=False)
    tune: bool | float = dataclasses.field(default=False, compare=False)  # True, or seconds.

    # For a SPIR-V module, once it is compiled.
    spec: Mapping[Any, object] | None = dataclasses.field(default=None, compare=False)
    samplers: Samplers | None = dataclasses.field(default=None, compare=False)
    keeps_split_defaults: bool = False  # For stored cases: see `cases.migration`.

    def cache_key(self) -> dict[str, object]:
        """Return the fields that can change what a compiler gives."""
        return {x.name: getattr(self, x.name) for x in dataclasses.fields(self) if x.compare}
