"""Slang, through slangc, or else through the compiler library that SlangPy comes with."""

import importlib.util
import os
import re
import sys
import tempfile
from pathlib import Path

from vkrun.base import external, files
from vkrun.base.errors import InputError, UnsupportedError, printable
from vkrun.compilers.languages import TARGET_ENVS, CompileFlags
from vkrun.compilers.registers import SHIFTS, has_clash
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.module import Module
from vkrun.spirv.parsing import parse

_ABOUT_THE_SOURCE = Op.Source, Op.SourceContinued


def find() -> str | None:
    if program := external.find("slangc"):
        return program
    package = importlib.util.find_spec("slangpy")
    folders = package.submodule_search_locations if package else None
    found = [each for folder in folders or () for each in Path(folder).glob("*slang-compiler.*")]
    return str(min(found)) if found else None


def compile_slang(
    path: files.Path, text: str, flags: CompileFlags, source_lines: bool, entry: str | None
) -> bytes:
    compiler = find()
    if compiler is None:
        raise UnsupportedError("Slang needs slangc on PATH, or its library: pip install slangpy")
    version = TARGET_ENVS[flags.target_env or "vulkan1.1"].replace(".", "_")
    options = [
        "-target",
        "spirv",
        "-profile",
        f"spirv_{version}",
        "-fvk-use-entrypoint-name",
        "-O0",
        "-matrix-layout-column-major",  # It is slangc's default, but not the library's.
    ]
    options += [*(f"-D{x}" for x in flags.defines), *(f"-I{x}" for x in flags.include_dirs)]
    options += ["-g1"] * source_lines
    with tempfile.TemporaryDirectory(prefix="vkrun-") as folder:
        source = os.path.abspath(path)
        if isinstance(path, files.Inline):
            files.write_atomically(source := f"{folder}/source.slang", text.encode())
        options += [
            "-lang",
            "slang",
            source,
            *(["-entry", entry, "-stage", "compute"] if entry else []),
        ]
        code, report = _run(compiler, options, folder)
        if code and has_clash(code, text):
            for register, shift in SHIFTS.items():
                options += f"-fvk-{register}-shift", str(shift), "all"
            code, report = _run(compiler, options, folder)
    if not code:
        report = re.sub(
            r"(?m)^(\S.*?)\((\d+)\): ", r"\1:\2: ", report.replace(source, files.shown(path))
        )
        said = "\n".join(map(printable, report.strip().splitlines())) or "it has no entry point"
        raise InputError(f"{files.shown(path)} does not compile:\n{said}")
    module = parse(code)
    # Older validators refuse a module for naming Slang as its language.
    kept = [each for each in module.instructions if each.opcode not in _ABOUT_THE_SOURCE]
    return Module(module.version_word, module.bound, kept).to_bytes()


def _run(compiler: str, options: list[str], folder: str) -> tuple[bytes, str]:
    """The module, which is empty after a failure, and the compiler's messages."""
    script = Path(__file__).with_name("slang_library.py")
    program = (
        [compiler]
        if Path(compiler).stem == "slangc"
        else [sys.executable, "-I", str(script), compiler]
    )
    output = Path(folder, "kernel.spv")
    result = external.run([*program, *options, "-o", output])
    code = output.read_bytes() if output.exists() and not result.returncode else b""
    crash = f"Slang crashed with signal {-result.returncode}" * (result.returncode < 0)
    return code, result.stderr.decode(errors="replace") + crash
