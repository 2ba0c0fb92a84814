"""`vkrun.load` and `vkrun.reflect`: kernels from files or bytes."""

import os

from vkrun.base import files
from vkrun.base.errors import InputError, about
from vkrun.compilers import shaders
from vkrun.runtime.device import Device, default_device
from vkrun.runtime.kernel import Kernel
from vkrun.runtime.launchable import Launchable
from vkrun.runtime.program import Program, Spec
from vkrun.spirv.analysis import reflect as reflection
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.interface import Reflection
from vkrun.spirv.parsing import parse

Source = files.Path | bytes | bytearray | memoryview


def load(
    source: Source,
    *,
    entry: str | None = None,
    spec: Spec | None = None,
    device: Device | None = None,
) -> Launchable:
    """A callable kernel, from SPIR-V bytes or a .spv, .spvasm, .comp, .glsl or .mlir file.

    `spec` gives specialization constants by name or id.
    """
    return load_with(source, entry, spec, device)


def load_with(
    source: Source,
    entry: str | None,
    spec: Spec | None,
    device: Device | None,
    dump_ir: str | None = None,
    source_lines: bool = False,
) -> Launchable:
    if device is not None and not isinstance(device, Device):
        raise InputError(f"device= takes a vkrun.Device, such as vkrun.Device({device!r})")
    if isinstance(source, (str, os.PathLike)) and shaders.is_mlir(source):
        from vkrun.compilers import mlir

        if spec:
            raise InputError("a kernel from MLIR has no specialization constants")
        return mlir.load(source, device or default_device(), entry=entry, dump_ir=dump_ir)
    code = _code_of(source, source_lines)
    with about(_name_of(source)):
        program = Program(code, entry, spec)
    return Kernel(program, device or default_device())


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
    """An MLIR function may lower to several."""
    if isinstance(source, (str, os.PathLike)) and shaders.is_mlir(source):
        from vkrun.compilers import mlir

        return mlir.compile_to_spirv(source, None)
    return [_code_of(source, source_lines=False)]


def _code_of(source: Source, source_lines: bool) -> bytes:
    if isinstance(source, (str, os.PathLike)):
        return shaders.read_spirv(source, source_lines)
    try:
        return memoryview(source).tobytes()
    except TypeError:
        raise InputError(f"a kernel is a path or bytes, not a {type(source).__name__}") from None


def _name_of(source: Source) -> str | None:
    return files.shown(source) if isinstance(source, (str, os.PathLike)) else None
