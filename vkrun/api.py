"""The entry points that join the compilers and the developer tools to the runtime.

Compilers, cases and tools are imported when first used, so that a host pays only for what it calls.
"""

import os
from _thread import allocate_lock
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from vkrun.base import files
from vkrun.base.errors import InputError, about
from vkrun.compilers import shaders
from vkrun.runtime.device import PlainDevice
from vkrun.runtime.kernel import Kernel
from vkrun.runtime.launchable import Grid, Launchable, Push
from vkrun.runtime.program import Program, Spec
from vkrun.spirv.analysis import reflect as reflection
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.interface import Reflection
from vkrun.spirv.parsing import parse

if TYPE_CHECKING:
    from vkrun.cases.case import Case
    from vkrun.cases.running import ReadyCase
    from vkrun.devtools.timing import Trial
    from vkrun.executable import Executable

Source = files.Path | bytes | bytearray | memoryview


class Device(PlainDevice):
    """An open device. It closes at the end of a `with`, or when nothing uses it any more.

    `device` is an index or a part of a name; `backend` is "auto", "kompute" or "vulkan". Either
    defaults to its variable, VKRUN_DEVICE or VKRUN_BACKEND. `validate` turns the messages of the
    Khronos validation layer into errors.
    """

    def __init__(
        self, device: int | str | None = None, *, backend: str | None = None, validate: bool = False
    ) -> None:
        super().__init__(device, backend=backend, validate=validate)
        if folder := os.environ.get("VKRUN_CAPTURE"):
            from vkrun.devtools import capture

            capture.attach(self._engine, folder)


_defaults: dict[tuple[object, ...], Device] = {}
_default_locks = {os.getpid(): allocate_lock()}


def _default_device() -> Device:
    """The device of kernels that were given none: one for each process and choice of variables."""
    process = os.getpid()
    key = process, *map(os.environ.get, ("VKRUN_DEVICE", "VKRUN_BACKEND", "VKRUN_MEMORY"))
    with _default_locks.setdefault(process, allocate_lock()):
        if key not in _defaults or _defaults[key]._engine.lock.is_closed:
            _defaults[key] = Device()
        return _defaults[key]


def load(
    source: Source,
    *,
    entry: str | None = None,
    spec: Spec | None = None,
    device: PlainDevice | None = None,
) -> Launchable:
    """A callable kernel, from SPIR-V bytes or a .spv, .spvasm, .comp, .glsl or .mlir file.

    `spec` gives specialization constants by name or id.
    """
    return _load(source, entry, spec, device)


def _load(
    source: Source,
    entry: str | None,
    spec: Spec | None,
    device: PlainDevice | None,
    dump_ir: str | None = None,
    source_lines: bool = False,
) -> Launchable:
    if device is not None and not isinstance(device, PlainDevice):
        raise InputError(f"device= takes a vkrun.Device, such as vkrun.Device({device!r})")
    if isinstance(source, (str, os.PathLike)) and shaders.is_mlir(source):
        from vkrun.runtime.function import CompiledFunction

        if spec:
            raise InputError("a kernel from MLIR has no specialization constants")
        device = device or _default_device()
        executable = compile_mlir(source, device, entry, dump_ir)
        if executable.host is not None:
            raise InputError(
                f"{files.shown(source)} is a host program: run it as `vkrun FILE` with no "
                "arguments, or name one of its kernels as the entry point"
            )
        return CompiledFunction(executable, device)
    code = _code_of(source, source_lines)
    with about(_name_of(source)):
        program = Program(code, entry, spec)
    return Kernel(program, device or _default_device())


def compile_mlir(
    path: files.Path,
    device: PlainDevice | None,
    entry: str | None = None,
    dump_ir: files.Path | None = None,
) -> "Executable":
    """With no device, every type is taken to be native."""
    from vkrun.compilers.mlir import cached, target

    if device is None:
        return cached.compile_file(path, target.ANY_DEVICE, entry, dump_ir)
    offered = device._target
    wanted = target.of(offered.capabilities, offered.subgroup_size, offered.cooperative_matrices)
    return cached.compile_file(path, wanted, entry, dump_ir)


def is_host_program(path: files.Path) -> bool:
    """Whether an MLIR file has a `@main` that makes its own launches."""
    from vkrun.compilers.mlir import cached

    return cached.is_host_program(path)


def reflect(source: Source) -> Reflection:
    """The interface of a module. It needs no device."""
    modules = modules_of(source)
    with about(_name_of(source)):
        found = [reflection.reflect(Analysis(parse(code))) for code in modules]
    return Reflection(
        max(module.version for module in found),
        tuple(dict.fromkeys(name for module in found for name in module.capabilities)),
        tuple(dict.fromkeys(name for module in found for name in module.extensions)),
        tuple(constant for module in found for constant in module.spec_constants),
        tuple(entry for module in found for entry in module.entry_points),
    )


def modules_of(source: Source) -> list[bytes]:
    """The SPIR-V of a source. An MLIR function has a module for each dispatch."""
    if isinstance(source, (str, os.PathLike)) and shaders.is_mlir(source):
        return compile_mlir(source, None).modules
    return [_code_of(source, source_lines=False)]


def prepare_case(
    case: "Case", device: PlainDevice, dump_ir: str | None = None, source_lines: bool = False
) -> "ReadyCase":
    from vkrun.cases.running import ReadyCase

    def load_kernel(path: str, entry: str | None, spec: Spec) -> Launchable:
        return _load(path, entry, spec, device, dump_ir, source_lines)

    return ReadyCase(case, device, load_kernel)


def sweep(
    source: Source,
    *arguments: Any,
    spec: Mapping[Any, Sequence[Any]],
    grid: Grid | None = None,
    threads: Grid | None = None,
    push: Push | None = None,
    expect: Mapping[int, Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    ulp: int | None = None,
    entry: str | None = None,
    device: PlainDevice | None = None,
    repeats: int | None = None,
    flops: float | None = None,
) -> list["Trial"]:
    """Time every combination of the specialization constants, and rank them: the fastest first.

    `expect` has the right results by argument position; a combination that fails it is not timed.
    """
    from vkrun.devtools import timing

    def load_with(choice: Spec) -> Launchable:
        return load(source, entry=entry, spec=choice, device=device)

    options = {"grid": grid, "threads": threads, "push": push}
    tolerance = rtol, atol, ulp
    return timing.sweep(load_with, arguments, options, spec, expect, tolerance, repeats, flops)


def _code_of(source: Source, source_lines: bool) -> bytes:
    if isinstance(source, (str, os.PathLike)):
        return shaders.read_spirv(source, source_lines)
    try:
        return memoryview(source).tobytes()
    except TypeError:
        raise InputError(f"a kernel is a path or bytes, not a {type(source).__name__}") from None


def _name_of(source: Source) -> str | None:
    return files.shown(source) if isinstance(source, (str, os.PathLike)) else None
