"""The entry points that join the compilers and the developer tools to the runtime.

Compilers, cases and tools are imported when first used, so that a host pays only for what it calls.
"""

import os
import sys
from _thread import allocate_lock
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from vkrun.base import files
from vkrun.base.errors import InputError, KernelWarning, UnsupportedError, about
from vkrun.compilers import shaders
from vkrun.runtime.device import PlainDevice
from vkrun.runtime.kernel import Kernel
from vkrun.runtime.launchable import Grid, Launchable, Push, Runnable
from vkrun.runtime.program import Program, Spec
from vkrun.spirv.analysis import reflect as reflection
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.interface import Reflection
from vkrun.spirv.parsing import parse

if TYPE_CHECKING:
    from vkrun.cases.case import Case, Step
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
        if key not in _defaults or not _defaults[key]._engine.is_usable:
            _defaults[key] = Device()
        return _defaults[key]


def load(
    source: Source,
    *,
    entry: str | None = None,
    spec: Spec | None = None,
    device: PlainDevice | None = None,
    fast_math: bool = False,
) -> Launchable:
    """A callable kernel, from SPIR-V bytes or a .spv, .spvasm, .comp, .glsl or .mlir file.

    `spec` gives specialization constants by name or id. `fast_math` lets the floats of a .mlir file
    depart from IEEE 754.
    """
    return _load(source, entry, spec, device, fast_math)


def _load(
    source: Source,
    entry: str | None,
    spec: Spec | None,
    device: PlainDevice | None,
    fast_math: bool,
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
        compile_ = _compiler_of(source, device, entry, dump_ir, fast_math)
        executable = compile_(True)
        if executable.host is not None:
            raise InputError(
                f"{files.shown(source)} is a host program: run it as `vkrun FILE` with no "
                "arguments, or name one of its kernels as the entry point"
            )
        return CompiledFunction(executable, device, lambda: compile_(False))
    if fast_math:
        raise InputError("fast math is a setting of MLIR's lowering: leave it out for this kernel")
    code = _code_of(source, source_lines)
    with about(_name_of(source)):
        program = Program(code, entry, spec)
    return Kernel(program, device or _default_device())


def compile_mlir(
    path: files.Path,
    device: PlainDevice | None,
    entry: str | None = None,
    dump_ir: files.Path | None = None,
    fast_math: bool = False,
) -> "Executable":
    """With no device, every type is taken to be native."""
    return _compiler_of(path, device, entry, dump_ir, fast_math)(True)


def _compiler_of(
    path: files.Path,
    device: PlainDevice | None,
    entry: str | None,
    dump_ir: files.Path | None,
    fast_math: bool,
) -> Callable[[bool], "Executable"]:
    """It takes whether to fuse across memrefs. The file is read now, since it may change later."""
    import warnings

    from vkrun.compilers import cached
    from vkrun.compilers.mlir import target

    text, wanted = cached.read(path), target.ANY_DEVICE
    if device is not None:
        has, quirks = device._target, device._engine.selection.quirks
        wanted = target.of(
            has.capabilities,
            has.features,
            has.subgroup_size,
            has.cooperative_matrices,
            quirks.miscompares_extended,
        )

    def compile_(fuses: bool) -> "Executable":
        settings = wanted._replace(fast_math=bool(fast_math), fuses=fuses)
        executable = cached.compile_file(path, text, settings, entry, dump_ir if fuses else None)
        for message in executable.warnings:
            warnings.warn(message, KernelWarning, stacklevel=4)
        return executable

    return compile_


def is_host_program(path: files.Path) -> bool:
    """Whether an MLIR file has a `@main` that makes its own launches."""
    from vkrun.compilers import cached

    return cached.is_host_program(path)


def reference(
    path: files.Path, *, entry: str | None = None, subgroup_size: int | None = None
) -> Runnable:
    """A .mlir file on the CPU, called as the result of `load` is. It needs no device.

    `subgroup_size` defaults to the one that the kernel declares, or else to 32.
    """
    return _reference(path, entry, subgroup_size)


def _reference(
    path: files.Path, entry: str | None, subgroup_size: int | None, dump_ir: str | None = None
) -> Runnable:
    from vkrun.compilers import cached

    if not (isinstance(path, (str, os.PathLike)) and shaders.is_mlir(path)):
        raise InputError(
            f"the reference runs only .mlir files, and {_name_of(path) or 'this'} is none"
        )
    if subgroup_size not in (None, *(1 << power for power in range(8))):
        raise InputError(f"subgroup_size must be a power of two up to 128; got {subgroup_size!r}")
    if sys.platform == "linux":
        from vkrun.runtime.reference import Reference

        return Reference(
            cached.compile_reference(path, entry, dump_ir), subgroup_size and int(subgroup_size)
        )
    raise UnsupportedError("the reference runs only on Linux")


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

    def load_kernel(step: "Step", path: str, spec: Spec) -> Launchable:
        return _load(path, step.entry, spec, device, step.fast_math, dump_ir, source_lines)

    return ReadyCase(case, load_kernel, device._target.max_storage_bytes)


def prepare_reference(case: "Case", subgroup_size: int | None, dump_ir: str | None) -> "ReadyCase":
    from vkrun.cases.running import ReadyCase

    def load_kernel(step: "Step", path: str, spec: Spec) -> Runnable:
        return _reference(path, step.entry, subgroup_size, dump_ir)

    return ReadyCase(case, load_kernel, max_bytes=1 << 32)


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
