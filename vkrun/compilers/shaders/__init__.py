"""The compilers from a kernel's file to SPIR-V, for every language but MLIR."""

import dataclasses
import re

from vkrun.base import files
from vkrun.base.errors import InputError
from vkrun.compilers.languages import TARGET_ENVS, is_mlir, language_of
from vkrun.compilers.options import (
    DEFAULT_OPTIONS,
    Options,
    refuse_shader_options,
    with_checked_shader_options,
)
from vkrun.spirv.parsing import MAX_MODULE_BYTES

__all__ = ["is_mlir", "read_spirv"]


def read_spirv(path: files.Path, options: Options = DEFAULT_OPTIONS) -> bytes:
    """Return the SPIR-V in a file, or a valid module compiled from the source in it."""
    language = language_of(path)
    if language is None:
        refuse_shader_options(options, "SPIR-V")
        return files.read_bytes(path, MAX_MODULE_BYTES)
    options = with_checked_shader_options(options)
    text = files.read_text(path, MAX_MODULE_BYTES)
    if language == "spvasm":
        refuse_shader_options(dataclasses.replace(options, target_env=None), "SPIR-V")
        return _assemble(path, text, options.target_env)
    if not text.strip():
        raise InputError(f"{files.shown(path)} is empty")
    if language in ("hlsl", "slang") and options.is_for_version_1:
        from vkrun.compilers.shaders import case_version_1 as stored

        compile_source = stored.compile_hlsl if language == "hlsl" else stored.compile_slang
        return compile_source(path, text, options)
    if language == "slang":
        from vkrun.compilers.shaders import slang

        return slang.compile_slang(path, text, options)
    if language == "hlsl":
        from vkrun.compilers.shaders import hlsl

        return hlsl.compile_hlsl(path, text, options)
    from vkrun.compilers.shaders import glslang

    return glslang.compile_glsl(path, text, options)


def _assemble(path: files.Path, text: str, target_env: str | None) -> bytes:
    from vkrun.base import external
    from vkrun.compilers.shaders.workspace import shown_lines

    stated = re.search(r"^; Version: (1\.[0-6])\s*$", text, re.MULTILINE)  # As spirv-dis writes it.
    version = TARGET_ENVS[target_env] if target_env else stated[1] if stated else "1.3"
    tool = external.require("spirv-as", package="spirv-tools")
    result = external.run([tool, "--target-env", f"spv{version}", "-o", "-", "-"], text.encode())
    if result.returncode:
        said = shown_lines(result.stderr.decode(errors="replace"))
        raise InputError(f"{files.shown(path)} does not assemble:\n{said}")
    return result.stdout
