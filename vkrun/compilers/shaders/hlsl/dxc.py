"""HLSL through DXC, Microsoft's compiler."""

import os
import re
from collections.abc import Sequence

from vkrun.base import external, files
from vkrun.base.errors import UnsupportedError
from vkrun.compilers.options import Options
from vkrun.compilers.shaders import validation, workspace
from vkrun.compilers.shaders.hlsl import language
from vkrun.compilers.shaders.includes import COMMENT, SourceTree
from vkrun.compilers.shaders.registers import SHIFTS, count_sharers
from vkrun.spirv.module import Module
from vkrun.spirv.parsing import parse

_OPTIONS = (
    *("-spirv", "-T", "cs_6_6", "-fvk-use-dx-layout"),
    *("-fspv-preserve-bindings", "-fvk-auto-shift-bindings"),
)
_SHIFT_OPTIONS = [x for kind, n in SHIFTS.items() for x in (f"-fvk-{kind}-shift", str(n), "all")]
_LATEST_TARGET = "vulkan1.3"  # Vulkan 1.4 takes no later SPIR-V, and is too new for most DXCs.


def find() -> str | None:
    program = external.find("dxc")
    return program and os.path.abspath(program)


def compile_with(compiler: str, path: files.Path, text: str, options: Options) -> bytes:
    texts = SourceTree(path, text, options.include_dirs).texts
    code = re.sub(COMMENT, " ", "\n".join(texts), flags=re.DOTALL)
    entry, wave_size = language.choose_entry(path, code, options.entry)
    has_half, defines = language.split_half_macro(options)
    for word in sorted(set(re.findall(r"\bmin1\w+", code))):
        if (wider := language.with_full_precision(word)) != word:
            defines.append(f"{word}={wider}")
    flags = [*_OPTIONS, "-E", entry, *["-enable-16bit-types"] * has_half]
    flags.append(f"-fspv-target-env={min(options.target_env or 'vulkan1.1', _LATEST_TARGET)}")
    flags += ["-fspv-debug=line"] * options.source_lines
    flags += [*(f"-D{x}" for x in defines), *(f"-I{x}" for x in options.include_dirs)]
    with workspace.temporary_folder() as folder:
        output, source = os.path.join(folder, "kernel.spv"), os.path.abspath(path)
        if isinstance(path, files.Inline):
            source = workspace.write(folder, "source.hlsl", text)

        def compile_shifted(shifts: Sequence[str]) -> Module:
            result = external.run([compiler, *flags, *shifts, "-Fo", output, source], b"", folder)
            report = workspace.report_of("DXC", result)
            if "SPIR-V CodeGen not available" in report:
                raise UnsupportedError(
                    f"{files.shown(compiler)} was built without SPIR-V: use the Vulkan SDK's dxc, "
                    "or take it off PATH to use Slang"
                )
            if result.returncode:
                raise workspace.compile_error(path, report.replace(source, os.fspath(path)))
            return parse(workspace.read_module(output))

        module = compile_shifted([])
        if count_sharers(module):  # Shifts part registers, but not what `vk::binding` has joined.
            module = min(module, compile_shifted(_SHIFT_OPTIONS), key=count_sharers)
    spirv = language.with_wave_requests(module, wave_size).to_bytes()
    validation.require_valid(spirv, path, "DXC", lambda: None)  # DXC has run its own validator.
    return spirv
