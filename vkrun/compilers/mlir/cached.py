"""Compiling a file for a target, unless the cache on disk already has the result."""

import contextlib
import functools
import importlib.machinery
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from vkrun import executable
from vkrun.base import cache, external, files
from vkrun.base.errors import UnsupportedError
from vkrun.compilers.mlir import tools
from vkrun.compilers.mlir.target import CompileTarget

if TYPE_CHECKING:
    from vkrun.compilers.mlir.compiler import Compiler

_MOST_BYTES = 64 << 20
_LIBRARIES = "xdsl", "numpy", "ml_dtypes"
_OWN_FOLDERS = "base", "compilers", "spirv"  # With `executable`, all that a compiler may import.


def compile_file(
    path: files.Path, target: CompileTarget, entry: str | None, dump_ir: files.Path | None
) -> executable.Executable:
    source = files.read_text(path, _MOST_BYTES)
    key = _key(source, os.path.basename(path), entry, target)
    if dump_ir is None and (stored := cache.fetch("mlir", key)) is not None:
        return executable.decode(stored)
    compiled = _compiler(path, source, dump_ir).compile(target, entry)
    cache.store("mlir", key, executable.encode(compiled))
    return compiled


def is_host_program(path: files.Path) -> bool:
    source = files.read_text(path, _MOST_BYTES)
    if "@main" not in source and '"main"' not in source:
        return False
    key = _key(source, "is a host program")
    answer = cache.fetch("mlir", key)
    if answer is None:
        answer = b"yes" if _compiler(path, source, None).is_host_program() else b"no"
        cache.store("mlir", key, answer)
    return answer == b"yes"


def _compiler(path: files.Path, source: str, dump_ir: files.Path | None) -> "Compiler":
    try:
        from vkrun.compilers.mlir.compiler import Compiler
    except ModuleNotFoundError as error:
        needed = "pip install 'vkrun[mlir]'"
        raise UnsupportedError(f"compiling MLIR needs the package {error.name}: {needed}") from None
    return Compiler(path, source, dump_ir)


def _key(*inputs: object) -> bytes:
    """The inputs, and the version of every program and every line of code that handles them."""
    programs = [tools.require_mlir_opt(), external.find("spirv-val")]
    with contextlib.suppress(UnsupportedError):  # The step that needs it will say so.
        programs.append(tools.companion("mlir-translate"))
    versions = [_version_of(os.path.realpath(path)) for path in programs if path]
    return ascii((versions, _code_versions(), inputs)).encode()


def _version_of(path: str) -> tuple[str, int, int]:
    """Asking a program or a library for its version would load it, so its file stands for that."""
    status = os.stat(path)
    return path, status.st_size, status.st_mtime_ns


@functools.cache
def _code_versions() -> list[tuple[str, int, int]]:
    return sorted(map(_version_of, _code_files()))


def _code_files() -> Iterator[str]:
    yield executable.__file__
    for top in _OWN_FOLDERS:
        for folder, _, names in os.walk(os.path.join(os.path.dirname(executable.__file__), top)):
            yield from (os.path.join(folder, name) for name in names if name.endswith(".py"))
    for library in _LIBRARIES:
        if (found := importlib.machinery.PathFinder.find_spec(library)) and found.origin:
            yield found.origin
