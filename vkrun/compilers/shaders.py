"""From a kernel's file to SPIR-V, for every language but MLIR."""

import re

from vkrun.base import files
from vkrun.base.errors import InputError, printable
from vkrun.compilers.languages import TARGET_ENVS, CompileFlags, is_mlir, language_of
from vkrun.spirv.parsing import MAX_MODULE_BYTES

__all__ = ["is_mlir", "read_spirv", "refuse_flags", "validate"]
_NO_FLAGS = CompileFlags()


def read_spirv(
    path: files.Path,
    source_lines: bool = False,
    flags: CompileFlags = _NO_FLAGS,
    entry: str | None = None,
) -> bytes:
    """With `source_lines`, a module that is compiled says which line each instruction is from."""
    language = language_of(path)
    if language is None:
        refuse_flags(flags, "SPIR-V")
        return files.read_bytes(path, MAX_MODULE_BYTES)
    text = files.read_text(path, MAX_MODULE_BYTES)
    if language == "spvasm":
        refuse_flags(flags._replace(target_env=None), "SPIR-V")
        return _assemble(path, text, flags.target_env)
    if not text.strip():
        raise InputError(f"{files.shown(path)} is empty")
    if language == "slang":
        from vkrun.compilers import slang

        return slang.compile_slang(path, text, flags, source_lines, entry)
    from vkrun.compilers import glslang

    if language == "hlsl":
        return glslang.compile_hlsl(path, text, flags, source_lines, entry)
    return glslang.compile_glsl(path, text, flags, source_lines)


def refuse_flags(flags: CompileFlags, language: str) -> None:
    if any(flags):
        raise InputError(
            f"-D, -I and --target-env are for GLSL, HLSL and Slang, and this kernel is {language}"
        )


def _assemble(path: files.Path, text: str, target_env: str | None) -> bytes:
    from vkrun.base import external

    stated = re.search(r"^; Version: (1\.[0-6])\s*$", text, re.MULTILINE)  # As spirv-dis writes it.
    version = TARGET_ENVS[target_env] if target_env else stated[1] if stated else "1.3"
    tool = external.require("spirv-as", package="spirv-tools")
    result = external.run([tool, "--target-env", f"spv{version}", "-o", "-", "-"], text.encode())
    if result.returncode:
        raise InputError(f"{files.shown(path)} does not assemble:\n{_lines(result.stderr)}")
    return result.stdout


def _lines(output: bytes) -> str:
    return "\n".join(
        map(printable, filter(str.strip, output.decode(errors="replace").splitlines()))
    )


def validate(code: bytes) -> str | None:
    """What spirv-val has against a module; None if it has nothing, or is not installed."""
    from vkrun.base import external

    tool = external.find("spirv-val")
    if tool is None:
        return None
    result = external.run([tool, "--target-env", "vulkan1.3", "--scalar-block-layout", "-"], code)
    return _lines(result.stderr) if result.returncode else None
