"""Compiling a file for a device, unless the cache on disk already has the result."""

import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING

from vkrun import executable
from vkrun.base import cache, files
from vkrun.base.errors import UnsupportedError
from vkrun.compilers.mlir import tools
from vkrun.executable import CAPABILITIES, Program, Target

if TYPE_CHECKING:
    from vkrun.compilers.mlir.compiler import Compiler
    from vkrun.runtime.device import Device

_MOST_BYTES = 64 << 20
# With no device, nothing is emulated, and the launch checks what the module turned out to need.
_ANY_DEVICE = Target(CAPABILITIES, subgroup_size=128, cooperative_matrices=None)


def compile_file(
    path: files.Path, device: "Device | None", entry: str | None, dump_ir: files.Path | None
) -> Program:
    target = _ANY_DEVICE
    if device is not None:
        offered = device._target
        capabilities = tuple(each for each in CAPABILITIES if each in offered.capabilities)
        target = Target(capabilities, offered.subgroup_size, offered.cooperative_matrices)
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


def _key(*parts: object) -> bytes:
    # Asking mlir-opt for its version would start it, so its file stands for the version.
    return ascii((_version_of(Path(tools.require_mlir_opt())), _own_version(), parts)).encode()


def _version_of(path: Path) -> tuple[str, int, int]:
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns


@functools.cache
def _own_version() -> list[tuple[str, int, int]]:
    return sorted(map(_version_of, Path(__file__).parent.rglob("*.py")))
