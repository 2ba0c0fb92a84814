"""From a source to SPIR-V or an `Executable`, for a device or for none."""

import dataclasses
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from vkrun.api.sources import Source
from vkrun.backends.quirks import Quirks
from vkrun.backends.target import Target
from vkrun.base import files
from vkrun.base.errors import InputError, KernelWarning
from vkrun.compilers import shaders
from vkrun.compilers.options import DEFAULT_OPTIONS, Options, refuse_shader_options
from vkrun.instruments.loop_limit import LOOP_BUDGET
from vkrun.runtime.device.plain_device import PlainDevice
from vkrun.runtime.launch.program import checked_subgroup_size

if TYPE_CHECKING:
    from vkrun.compilers.mlir.target import CompileTarget
    from vkrun.compilers.weights import Weights
    from vkrun.executable.programs import Compiled


def compile_mlir(
    path: files.Path, device: PlainDevice | None, options: Options = DEFAULT_OPTIONS
) -> "Compiled":
    """Return what an MLIR file compiles to. With no device, every type is taken to be native."""
    from vkrun.executable import programs

    compile_, weights = compiler_of(path, device, options)
    compiled = compile_()
    if isinstance(compiled, programs.HostProgram):
        return compiled._replace(text=weights.appended_to(compiled.text))
    return compiled


def compiler_of(
    path: files.Path,
    device: PlainDevice | None,
    options: Options,
) -> tuple[Callable[..., "Compiled"], "Weights"]:
    """Return a compile function, whose keywords override options, and the file's weights.

    The file is read now, since it may change later. Only a call with no keywords warns or dumps IR.
    """
    import warnings

    from vkrun.compilers import cached
    from vkrun.compilers.mlir.target import ANY_DEVICE
    from vkrun.executable import programs

    refuse_shader_options(options, "MLIR")
    text, weights = cached.read(path)
    size = checked_subgroup_size(options.subgroup_size)
    has_lines = bool(options.source_lines or (device and device.engine.is_checked))
    options = dataclasses.replace(options, subgroup_size=size, source_lines=has_lines)
    wanted = (
        target_of(device.engine.target, device.engine.quirks, options) if device else ANY_DEVICE
    )

    def compile_(**changes: Any) -> "Compiled":
        chosen = dataclasses.replace(options, dump_ir=None, **changes) if changes else options
        compiled = cached.compile_file(path, text, wanted, chosen)
        if not (changes or isinstance(compiled, programs.SpirvModule)):
            for message in compiled.warnings:
                warnings.warn(message, KernelWarning, stacklevel=4)
        return compiled

    return compile_, weights


def target_of(has: Target, quirks: Quirks, options: Options) -> "CompileTarget":
    """Return all that the compiler is told of a device."""
    from vkrun.compilers.mlir import target

    size = options.subgroup_size
    return target.of(
        has.capabilities,
        has.features,
        size if size and size in has.subgroup_sizes else has.subgroup_size,
        has.cooperative_matrices,
        quirks.miscompares_extended,
        quirks.runs_on_the_cpu,
        quirks.is_dependable or has.max_sized_subgroups > 0,
        has.max_storage_buffers,
    )._replace(
        loop_budget=LOOP_BUDGET if quirks.may_stop_loops and not options.is_exported else None,
        has_scalar_code=not quirks.lacks_scalar_code,
        optimises=not quirks.optimises_nothing,
        has_vector_loads=quirks.has_vector_loads(has.features),
        misnumbers_subgroups=quirks.misnumbers_subgroups,
        has_accurate_sine=quirks.has_accurate_sine,
        subgroup_sizes=has.subgroup_sizes,
        max_sized_subgroups=has.max_sized_subgroups,
        max_invocations=min(has.max_invocations, target.MOST_INVOCATIONS),
        max_workgroup_bytes=has.max_workgroup_bytes,
        max_buffer_bytes=1 << min(has.max_storage_bytes.bit_length() - 1, 31),
    )


def code_of(source: Source, options: Options) -> bytes:
    """Return the one module of a source that is not MLIR: bytes, SPIR-V or a shader."""
    if isinstance(source, (str, os.PathLike)):
        return shaders.read_spirv(source, options)
    refuse_shader_options(options, "SPIR-V")
    try:
        return memoryview(source).tobytes()
    except TypeError:
        raise InputError(f"a kernel is a path or bytes, not a {type(source).__name__}") from None
