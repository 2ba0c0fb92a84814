"""From a kernel's file to SPIR-V, for every language but MLIR."""

import os
import re

from vkrun.base import files
from vkrun.base.errors import InputError, printable
from vkrun.spirv.parsing import MAX_MODULE_BYTES

_GLSL_SUFFIXES = (".comp", ".glsl")
_OTHER_STAGES = (".vert", ".frag", ".geom", ".tesc", ".tese", ".mesh", ".task", ".rgen")
_NEEDS_LATER_SPIRV = r"(?i)not supported for current targeted SPIR-V|requires SPIR-V 1\.[4-6]"


def suffix_of(path: files.Path) -> str:
    return os.path.splitext(os.fspath(path))[1].lower()


def is_mlir(path: files.Path) -> bool:
    return suffix_of(path) == ".mlir"


def read_spirv(path: files.Path, source_lines: bool = False) -> bytes:
    """With `source_lines`, a module compiled from GLSL says which line each instruction is from."""
    suffix = suffix_of(path)
    if suffix in _GLSL_SUFFIXES:
        return _compile_glsl(path, source_lines)
    if suffix == ".spvasm":
        return _assemble(path)
    if suffix == ".toml":
        raise InputError(f"{files.shown(path)} is a case file: give the kernel that it names")
    if suffix in _OTHER_STAGES:
        raise InputError(f"{files.shown(path)} is a {suffix[1:]} shader, not a compute kernel")
    return files.read_bytes(path, MAX_MODULE_BYTES)


def _assemble(path: files.Path) -> bytes:
    from vkrun.base import external

    text = files.read_text(path, MAX_MODULE_BYTES)
    stated = re.search(r"^; Version: (1\.[0-6])\s*$", text, re.MULTILINE)  # As spirv-dis writes it.
    target = f"spv{stated[1] if stated else '1.3'}"
    tool = external.require("spirv-as", package="spirv-tools")
    result = external.run([tool, "--target-env", target, "-o", "-", "-"], text.encode())
    if result.returncode:
        raise InputError(f"{files.shown(path)} does not assemble:\n{_tidy(result.stderr)}")
    return result.stdout


def _compile_glsl(path: files.Path, source_lines: bool) -> bytes:
    import tempfile

    from vkrun.base import external

    text = files.read_text(path, MAX_MODULE_BYTES)
    if not text.strip():
        raise InputError(f"{files.shown(path)} is empty")
    tool = external.require("glslangValidator", "glslang", package="glslang-tools")
    includes = os.path.dirname(os.path.abspath(path))
    try:
        with tempfile.TemporaryDirectory(prefix="vkrun-") as folder:
            output = os.path.join(folder, "kernel.spv")
            command = [
                tool,
                "--stdin",
                "-S",
                "comp",
                f"-I{includes}",
                "-o",
                output,
                *["-g"] * source_lines,
            ]
            # The oldest target that will do, since Kompute stops at Vulkan 1.1.
            for target in "vulkan1.1", "vulkan1.3":
                result = external.run([*command, "--target-env", target], text.encode())
                report = _tidy(result.stdout + result.stderr)
                if not result.returncode:
                    return files.read_bytes(output)
                if not re.search(_NEEDS_LATER_SPIRV, report):
                    break
    except OSError as error:
        raise InputError(f"no temporary folder to compile in: {error.strerror}") from None
    report = re.sub(
        r"(?m)^(\w+): (?:0|stdin):(\d+):", lambda m: f"{files.shown(path)}:{m[2]}:", report
    )
    raise InputError(f"{files.shown(path)} does not compile:\n{report}")


def _tidy(output: bytes) -> str:
    noise = re.compile(
        r"^(stdin|)$|compilation (errors|terminated)|not generated|Missing entry point"
    )
    lines = [line.rstrip() for line in output.decode(errors="replace").splitlines()]
    return (
        "\n".join(printable(line) for line in lines if not noise.search(line))
        or "\n".join(lines).strip()
    )


def validate(code: bytes) -> str | None:
    """What spirv-val has against a module; None if it has nothing, or is not installed."""
    from vkrun.base import external

    tool = external.find("spirv-val")
    if tool is None:
        return None
    result = external.run([tool, "--target-env", "vulkan1.3", "--scalar-block-layout", "-"], code)
    return _tidy(result.stderr) if result.returncode else None
