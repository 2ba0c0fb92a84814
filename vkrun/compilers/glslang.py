"""GLSL and HLSL, through glslang."""

import os
import re
import tempfile
from collections.abc import Sequence

from vkrun.base import external, files
from vkrun.base.errors import InputError, printable, quoted
from vkrun.compilers.languages import CompileFlags
from vkrun.compilers.registers import SHIFTS, has_clash

_NEEDS_LATER_SPIRV = r"(?i)not supported for current targeted SPIR-V|requires SPIR-V 1\.[4-6]"
_NOISE = re.compile(r"^(stdin|)$|compilation (errors|terminated)|not generated|Missing entry point")
_COMMENT = r"//[^\n]*|/\*.*?\*/"
_VERSION = re.compile(rf"(?:\s|{_COMMENT})*+#[ \t]*version[^\n]*\n", re.DOTALL)
_KERNEL = re.compile(r"\[\s*numthreads[^{;]*?\bvoid\s+(\w+)", re.IGNORECASE)
_PUSHED_STRUCT = re.compile(r"(\[\[\s*vk::push_constant\s*\]\]\s*)(\w+)(\s+\w+\s*;)")
_REGISTER_KINDS = {"t": "texture", "u": "UAV", "b": "cbuffer", "s": "sampler"}


def find() -> str | None:
    return external.find("glslangValidator", "glslang")


def compile_glsl(path: files.Path, text: str, flags: CompileFlags, source_lines: bool) -> bytes:
    if re.search(r"#\s*include", text) and (version := _VERSION.match(text)):
        following = version[0].count("\n") + 1
        added = f"#extension GL_GOOGLE_include_directive : enable\n#line {following}\n"
        text = version[0] + added + text[version.end() :]
    return _compile(path, text, flags, ["-g"] * source_lines)


def compile_hlsl(
    path: files.Path, text: str, flags: CompileFlags, source_lines: bool, entry: str | None
) -> bytes:
    kernels = [*dict.fromkeys(_KERNEL.findall(re.sub(_COMMENT, "", text, flags=re.DOTALL)))]
    if entry is None and len(kernels) > 1:
        raise InputError(
            f"{files.shown(path)} has several entry points ({', '.join(kernels)}): choose one "
            "with --entry or entry="
        )
    entry = entry or next(iter(kernels), "main")
    options = ["-D", "-e", entry, "--auto-map-bindings", *["-g"] * source_lines]
    options += ["--hlsl-enable-16bit-types"] * bool(re.search(r"(float|int)16_t", text))
    # glslang would take such a plain struct for a uniform.
    text = _PUSHED_STRUCT.sub(r"\1ConstantBuffer<\2>\3", text)
    code = _compile(path, text, flags, options, entry)
    if has_clash(code, text):
        for register, shift in SHIFTS.items():
            options += f"--shift-{_REGISTER_KINDS[register]}-binding", str(shift)
        code = _compile(path, text, flags, [*options, "--hlsl-iomap"], entry)
    return code


def _compile(
    path: files.Path, text: str, flags: CompileFlags, options: Sequence[str], entry: str = "main"
) -> bytes:
    tool = external.require("glslangValidator", "glslang", package="glslang-tools")
    # Older versions find only includes in quotes.
    text = re.sub(r"(?m)^([ \t]*#[ \t]*include[ \t]*)<([^>\n]*)>", r'\1"\2"', text)
    shown, beside = files.shown(path), files.folder_of(path)
    try:
        with tempfile.TemporaryDirectory(prefix="vkrun-") as folder:
            output = os.path.join(folder, "kernel.spv")
            command = [os.path.abspath(tool), "--stdin", "-S", "comp", "-o", output, *options]
            command += [f"-D{each}" for each in flags.defines]
            command += [f"-I{each}" for each in flags.include_dirs]
            # By default the oldest target that will do, since Kompute stops at Vulkan 1.1.
            for target in [flags.target_env] if flags.target_env else ["vulkan1.1", "vulkan1.3"]:
                # It looks for includes in its working directory first, so that is the file's own.
                words = [*command, "--target-env", target]
                result = external.run(words, text.encode(), beside or folder)
                report = _tidy(result.stdout + result.stderr)
                if "Entry point not found" in report and report.count("\n") < 2:
                    raise InputError(f"{shown} has no entry point {quoted(entry)}")
                if not result.returncode:
                    return files.read_bytes(output)
                if not re.search(_NEEDS_LATER_SPIRV, report):
                    break
    except OSError as error:
        raise InputError(f"no temporary folder to compile in: {error.strerror}") from None

    def placed(found: re.Match[str]) -> str:
        return f"{files.shown(source_file(found[1], path))}:{found[2]}:"

    report = re.sub(r"(?m)^(\S+?)\((\d+)\):", placed, report)
    report = re.sub(r"(?m)^[A-Z]+: (.+?):(\d+):", placed, report)
    raise InputError(f"{shown} does not compile:\n{report}")


def source_file(name: str, path: files.Path) -> str:
    """The file that glslang calls `name`, when it compiles `path`."""
    if name in ("0", "stdin", ""):
        return os.fspath(path)
    return os.path.normpath(os.path.join(os.path.dirname(path), name))


def _tidy(output: bytes) -> str:
    lines = [line.rstrip() for line in output.decode(errors="replace").splitlines()]
    kept = [printable(line) for line in lines if not _NOISE.search(line)]
    return "\n".join(kept or lines).strip()
