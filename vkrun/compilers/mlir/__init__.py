"""MLIR to SPIR-V, and running the result. xDSL is imported only when the cache has no answer."""

from collections.abc import Mapping

from vkrun.base import files
from vkrun.base.errors import InputError
from vkrun.compilers.mlir.cached import compile_file, is_host_program
from vkrun.compilers.mlir.tools import find_mlir_opt
from vkrun.mgpu import runner
from vkrun.runtime.device import Device
from vkrun.runtime.function import Function
from vkrun.runtime.launchable import Launchable

__all__ = ["compile_to_spirv", "find_mlir_opt", "is_host_program", "load", "run_host_program"]


def load(
    path: files.Path, device: Device, *, entry: str | None = None, dump_ir: files.Path | None = None
) -> Launchable:
    """A `gpu.func` kernel, or a `func.func` of launches and linalg ops."""
    program = compile_file(path, device, entry, dump_ir)
    if program.host is not None:
        raise InputError(
            f"{files.shown(path)} is a host program: run it as `vkrun FILE` with no arguments, "
            "or name one of its kernels as the entry point"
        )
    return Function(program, device)


def compile_to_spirv(
    path: files.Path,
    device: Device | None,
    *,
    entry: str | None = None,
    dump_ir: files.Path | None = None,
) -> list[bytes]:
    """One module for each dispatch. With no device, every type is taken to be native."""
    return compile_file(path, device, entry, dump_ir).modules


def run_host_program(
    path: files.Path,
    device: Device,
    mgpu_library: str,
    *,
    dump_ir: files.Path | None = None,
    environment: Mapping[str, str],
) -> int:
    """Run `@main` in the whole of `environment`, and give mlir-runner's exit status."""
    program = compile_file(path, device, None, dump_ir)
    if program.host is None:
        raise InputError(f"{files.shown(path)} has no @main to run")
    return runner.run(program, mgpu_library, environment)
