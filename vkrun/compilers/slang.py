"""Slang, through slangc, or else through the compiler library that SlangPy comes with."""

import ctypes
import functools
import importlib.util
import os
import re
import tempfile
import threading
from pathlib import Path
from typing import Any

from vkrun.base import external, files
from vkrun.base.errors import InputError, UnsupportedError, printable
from vkrun.compilers.languages import TARGET_ENVS, CompileFlags
from vkrun.compilers.registers import SHIFTS, has_clash
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.module import Module
from vkrun.spirv.parsing import parse

_ABOUT_THE_SOURCE = Op.Source, Op.SourceContinued
_one_at_a_time = threading.Lock()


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
        if code and has_clash(code):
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
    if Path(compiler).stem != "slangc":
        with _one_at_a_time:
            return _through_library(compiler, options)
    output = Path(folder, "kernel.spv")
    result = external.run([compiler, *options, "-o", output])
    code = output.read_bytes() if output.exists() and not result.returncode else b""
    return code, result.stderr.decode(errors="replace")


@functools.cache
def _session(path: str) -> tuple[Any, ctypes.c_void_p]:
    try:
        library = ctypes.CDLL(path)
    except OSError as error:
        raise UnsupportedError(f"Slang's library cannot be loaded: {error}") from None
    for name in "spCreateSession", "spCreateCompileRequest", "spGetCompileRequestCode":
        getattr(library, name).restype = ctypes.c_void_p
    library.spGetDiagnosticOutput.restype = ctypes.c_char_p
    return library, ctypes.c_void_p(library.spCreateSession(None))


def _through_library(path: str, options: list[str]) -> tuple[bytes, str]:
    library, session = _session(path)
    request = ctypes.c_void_p(library.spCreateCompileRequest(session))
    try:
        words = [*map(os.fsencode, [*options, "-whole-program"])]
        listed, size = (ctypes.c_char_p * len(words))(*words), ctypes.c_size_t()
        has_failed = (
            library.spProcessCommandLineArguments(request, listed, len(words)) < 0
            or library.spCompile(request) < 0
        )
        report = (library.spGetDiagnosticOutput(request) or b"").decode(errors="replace")
        code = None if has_failed else library.spGetCompileRequestCode(request, ctypes.byref(size))
        return ctypes.string_at(code, size.value) if code else b"", report
    finally:
        library.spDestroyCompileRequest(request)
