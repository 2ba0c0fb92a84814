"""The interface of a source, over all of its modules."""

import os
from collections.abc import Mapping, Sequence

from vkrun.api.compilation import code_of, compile_mlir
from vkrun.api.sources import Source, name_of
from vkrun.base import files
from vkrun.base.collector import collector_paused
from vkrun.base.errors import InputError, about
from vkrun.compilers import languages
from vkrun.compilers.options import Options, define_texts, folder_texts
from vkrun.executable import programs
from vkrun.spirv.analysis import reflection as reflection
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.interface import Reflection
from vkrun.spirv.parsing import parse
from vkrun.spirv.passes.specialization import with_one_default


def reflect(
    source: Source,
    *,
    entry: str | None = None,
    defines: Mapping[str, object] | Sequence[str] | None = None,
    include_dirs: Sequence[files.Path] | None = None,
    target_env: str | None = None,
) -> Reflection:
    """Return a module's entry points, bindings and constants. It needs no device.

    Args:
        source: SPIR-V bytes, or the path of a kernel.
        entry: Which entry point of a source to compile.
        defines: Macros for GLSL, HLSL or Slang, by name. One that is `None` has no value.
        include_dirs: More folders in which to look for headers.
        target_env: The Vulkan version to compile a shader for, such as "vulkan1.2".
    """
    options = Options(
        entry=entry,
        defines=define_texts(defines),
        include_dirs=folder_texts(include_dirs),
        target_env=target_env,
    )
    return reflect_source(source, options)


def reflect_source(source: Source, options: Options) -> Reflection:
    """Return the interface of a source, merged over all of its modules."""
    modules = modules_of(source, options)
    with about(name_of(source)), collector_paused():
        found = [reflection.reflect(_as_loaded(Analysis(parse(code)))) for code in modules]
    return Reflection(
        max((module.version for module in found), default=(1, 0)),
        tuple(dict.fromkeys(name for module in found for name in module.capabilities)),
        tuple(dict.fromkeys(name for module in found for name in module.extensions)),
        tuple(constant for module in found for constant in module.spec_constants),
        tuple(entry for module in found for entry in module.entry_points),
    )


def _as_loaded(analysis: Analysis) -> Analysis:
    try:
        return with_one_default(analysis, None)
    except InputError:  # A launch must give that constant a value, but the rest can be described.
        return analysis


def compiled_for_any_device(path: files.Path, options: Options) -> programs.Compiled:
    """Return an entry point of an MLIR file or of a model file, for no device in particular."""
    if not languages.is_model(path):
        return compile_mlir(path, None, options)
    from vkrun.api.model_files import executable_for
    from vkrun.executable.model_file import ModelFile

    with ModelFile(path) as model:
        return executable_for(model, None, options)


def modules_of(source: Source, options: Options) -> list[bytes]:
    """Return the SPIR-V of a source. An MLIR function has a module for each of its kernels."""
    if isinstance(source, (str, os.PathLike)) and languages.has_functions(source):
        return [*programs.modules_of(compiled_for_any_device(source, options))]
    return [code_of(source, options)]
