"""The choices with which a kernel is compiled and loaded, as one record."""

import dataclasses
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from vkrun.base import files
from vkrun.base.errors import InputError, quoted
from vkrun.compilers.languages import TARGET_ENVS

Defines = Mapping[str, object] | Iterable[str]
Samplers = Mapping[Any, str] | str
_DEFINE = r"[A-Za-z_]\w*(\([\w, ]*\))?(=[^\n\r\0]*(?<!\\))?"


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
    # Whether others will launch the modules, and not vkrun's own steps. It changes the target.
    is_exported: bool = dataclasses.field(default=False, compare=False)
    fuses_arguments: bool = True  # Whether kernels may count on memref arguments not overlapping.
    # Whether kernels may count on bounds that the host checks at each call. That takes a host that
    # can run other kernels for a call which breaks them.
    makes_assumptions: bool = False
    # Which candidate each linalg region takes, by its tuning key. The default is the first.
    schedule_indices: Mapping[str, int] = dataclasses.field(default_factory=dict, hash=False)
    dump_ir: files.Path | None = dataclasses.field(default=None, compare=False)
    tune: bool | float = dataclasses.field(default=False, compare=False)  # True, or seconds.

    # For a SPIR-V module, once it is compiled.
    spec: Mapping[Any, object] | None = dataclasses.field(default=None, compare=False)
    samplers: Samplers | None = dataclasses.field(default=None, compare=False)
    # For the sanitizer: whether the host has robust buffer access, and its other features.
    robust: bool = dataclasses.field(default=False, compare=False)
    host_features: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    is_for_version_1: bool = False  # Whether it must mean what case files of that version assume.

    def cache_key(self) -> dict[str, object]:
        """Return the fields that can change what a compiler gives."""
        return {x.name: getattr(self, x.name) for x in dataclasses.fields(self) if x.compare}


DEFAULT_OPTIONS = Options()


def define_texts(defines: Defines | None) -> tuple[str, ...]:
    """Return macros as NAME=VALUE. A dict may have None for a bare name, and booleans."""
    if isinstance(defines, str):
        raise InputError("defines takes a dict, and include_dirs a list")
    if not isinstance(defines, Mapping):
        return tuple(defines or ())
    return tuple(
        name if value is None else f"{name}={int(value) if type(value) is bool else value}"
        for name, value in defines.items()
    )


def folder_texts(include_dirs: Iterable[files.Path] | None) -> tuple[str, ...]:
    """Return a list of folders as strings. One bare path is refused."""
    if isinstance(include_dirs, (str, os.PathLike)):
        raise InputError("defines takes a dict, and include_dirs a list")
    return tuple(os.fspath(each) for each in include_dirs or ())


def with_checked_shader_options(options: Options) -> Options:
    """Return the options with each macro once and each include folder absolute, or refuse them.

    A macro without a value becomes 1, as in C.
    """
    by_name = {}
    for define in options.defines:
        if not re.fullmatch(_DEFINE, define):
            raise InputError(f"a define is NAME or NAME=VALUE, on one line; got {quoted(define)}")
        by_name[re.split("[=(]", define)[0]] = define if "=" in define else f"{define}=1"
    folders = tuple(map(os.path.abspath, options.include_dirs))
    for folder in folders:
        if not os.path.isdir(folder):
            raise InputError(f"the include folder {files.shown(folder)} does not exist")
    if options.target_env is not None and options.target_env not in TARGET_ENVS:
        given, known = quoted(str(options.target_env)), ", ".join(TARGET_ENVS)
        raise InputError(f"the target is {given}; it must be one of: {known}")
    return dataclasses.replace(options, defines=tuple(by_name.values()), include_dirs=folders)


def refuse_shader_options(options: Options, language: str) -> None:
    """Refuse the options of the shader compilers for a kernel in another language."""
    if options.defines or options.include_dirs or options.target_env is not None:
        raise InputError(
            f"-D, -I and --target-env are for GLSL, HLSL and Slang, and this kernel is {language}"
        )
