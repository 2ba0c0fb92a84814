"""From a source to something callable, on a device or on the CPU."""

import dataclasses
import os
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from vkrun.api.compilation import code_of, compiler_of
from vkrun.api.device import default_device
from vkrun.api.sources import Source, name_of
from vkrun.base import files
from vkrun.base.collector import collector_paused
from vkrun.base.errors import InputError, UnsupportedError, about
from vkrun.compilers import languages, shaders
from vkrun.compilers.options import Options, Samplers, define_texts, folder_texts
from vkrun.runtime.device.plain_device import PlainDevice
from vkrun.runtime.kernels.kernel import Kernel
from vkrun.runtime.kernels.launchable import Launchable, Runnable
from vkrun.runtime.launch.program import Program, Spec, checked_subgroup_size
from vkrun.spirv.host_features import ROBUST_READS

if TYPE_CHECKING:
    from vkrun.executable.programs import Compiled
    from vkrun.runtime.functions.compiled_function import CompiledFunction


def load(
    source: Source,
    *,
    entry: str | None = None,
    spec: Spec | None = None,
    device: PlainDevice | None = None,
    fast_math: bool = False,
    defines: Mapping[str, object] | None = None,
    include_dirs: Sequence[files.Path] | None = None,
    target_env: str | None = None,
    samplers: Samplers | None = None,
    subgroup_size: int | None = None,
    pipeline: str | None = None,
    tune: bool | float = False,
) -> Launchable:
    """Compile a kernel or a function, and return a callable that runs it on a device.

    Args:
        source: SPIR-V bytes, or the path of SPIR-V, GLSL, HLSL, Slang, MLIR, ONNX or a model file.
        entry: The name of the entry point or function, if there are several.
        spec: Specialization constants, by name or id.
        device: Where it runs. Without one, all kernels share a default device.
        fast_math: Whether MLIR's floats may depart from IEEE 754.
        defines: Macros for GLSL, HLSL or Slang, by name. One that is `None` has no value.
        include_dirs: More folders in which to look for headers.
        target_env: The Vulkan version to compile a shader for, such as "vulkan1.2".
        samplers: A text such as "linear,repeat" for all samplers, or a dict of those by name.
        subgroup_size: The size that subgroups must have. For MLIR, one that the device lacks is
            emulated.
        pipeline: MLIR passes to run first, as `mlir-opt --pass-pipeline` takes them.
        tune: Whether the first call searches the schedules of linalg ops. A number is its limit in
            seconds, and `True` is a minute.
    """
    if not isinstance(pipeline, str | None):
        raise InputError('pipeline= takes a string, such as "builtin.module(cse)"')
    if not (isinstance(tune, int | float) and tune >= 0):
        raise InputError(f"tune= takes True, or a number of seconds; got {tune!r}")
    options = Options(
        entry=entry,
        spec=spec,
        fast_math=bool(fast_math),
        defines=define_texts(defines),
        include_dirs=folder_texts(include_dirs),
        target_env=target_env,
        samplers=samplers,
        subgroup_size=subgroup_size,
        pipeline=pipeline,
        tune=tune,
    )
    return load_kernel(source, device, options)


def loads(text: str | bytes, *, language: str = "mlir", **options: Any) -> Launchable:
    """Compile source from a string, and return a callable as `load` does.

    Args:
        text: The source.
        language: "mlir", "glsl", "hlsl", "slang" or "spvasm".
        **options: The keywords of `load`.
    """
    if not isinstance(text, (str, bytes)):
        raise InputError(f"loads takes source as a string, not a {type(text).__name__}")
    data = text.encode(errors="replace") if isinstance(text, str) else text
    return load(languages.inline("<string>", data, language), **options)


def load_kernel(source: Source, device: PlainDevice | None, options: Options) -> Launchable:
    if device is not None and not isinstance(device, PlainDevice):
        raise InputError(f"device= takes a vkrun.Device, such as vkrun.Device({device!r})")
    path = source if isinstance(source, (str, os.PathLike)) else None
    if path and languages.has_functions(path) and (options.robust or options.host_features):
        raise InputError("MLIR defines no access out of bounds: leave out robust and host_features")
    if path and shaders.is_mlir(path):
        return _load_mlir(path, device or default_device(), options)
    if path and languages.is_model(path):
        return load_model(path, device or default_device(), options)
    if options.fast_math or options.tune or options.pipeline is not None:
        what = "fast math" if options.fast_math else "tuning" if options.tune else "a pipeline"
        raise InputError(f"{what} is a setting of MLIR's lowering: leave it out for this kernel")
    checks = (
        device.engine.is_checked if device else os.environ.get("VKRUN_CHECK", "") not in ("", "0")
    )
    code = code_of(
        source, dataclasses.replace(options, source_lines=options.source_lines or checks)
    )
    with about(name_of(source)), collector_paused():
        program = Program(
            code,
            options.entry,
            options.spec,
            options.samplers,
            options.subgroup_size,
            unifies_defaults=not options.is_for_version_1,
        )
    program.host_features = frozenset(options.host_features + (ROBUST_READS,) * options.robust)
    if path and languages.language_of(path) not in (None, "spvasm"):
        program.origin = path
    return Kernel(program, device or default_device())


def load_model(path: files.Path, device: PlainDevice, options: Options) -> "CompiledFunction":
    """Return a function of a model file, whatever that file is named."""
    from vkrun.api.model_files import executable_for
    from vkrun.executable.model_file import ModelFile
    from vkrun.runtime.functions.compiled_function import CompiledFunction
    from vkrun.runtime.functions.executor import Executor
    from vkrun.runtime.functions.globals import GlobalLoader

    if options.spec or options.samplers:
        raise InputError("a model file has no specialization constants and no samplers")
    with ModelFile(path) as model, collector_paused():
        executable = executable_for(model, device.engine, options)
        loader = GlobalLoader(device.engine, model, (os.path.realpath(path), model.code_digest))
        return CompiledFunction(Executor(executable, device, loader=loader))


def _load_mlir(path: files.Path, device: PlainDevice, options: Options) -> Launchable:
    from vkrun.executable.function import Executable
    from vkrun.executable.programs import HostProgram, SpirvModule
    from vkrun.runtime.functions.compiled_function import CompiledFunction
    from vkrun.runtime.functions.executor import Executor
    from vkrun.runtime.functions.globals import GlobalLoader

    compile_, weights = compiler_of(
        path, device, dataclasses.replace(options, makes_assumptions=True)
    )
    executable = compile_()
    if isinstance(executable, SpirvModule):
        return load_kernel(executable.code, device, dataclasses.replace(options, pipeline=None))
    if options.spec or options.samplers:
        raise InputError("a kernel from MLIR has no specialization constants and no samplers")
    if isinstance(executable, HostProgram):
        raise InputError(
            f"{files.shown(path)} is a host program: run it as `vkrun FILE` with no "
            "arguments, or name one of its other functions, or a gpu.func, as the entry point"
        )
    loader = GlobalLoader(device.engine, weights, (os.path.realpath(path), weights.text_digest))

    def function_of(executable: "Compiled") -> CompiledFunction:
        assert isinstance(executable, Executable)
        size = options.subgroup_size
        return CompiledFunction(
            Executor(executable, device, loader=loader, subgroup_size=size, origin=path)
        )

    if not options.tune:
        return function_of(executable)
    from vkrun.devtools.timing import tuning

    seconds = tuning.DEFAULT_SECONDS if options.tune is True else options.tune
    default = function_of(executable)
    return tuning.TunedFunction(
        default, lambda indices: function_of(compile_(schedule_indices=indices)), seconds
    )


def reference(
    path: files.Path, *, entry: str | None = None, subgroup_size: int | None = None
) -> Runnable:
    """Return an MLIR file as a function on the CPU, which is called as the result of `load` is.

    It needs no Vulkan driver, and shares no code generation with the kernels that it judges.

    Args:
        path: The MLIR file.
        entry: The name of the entry point or function, if there are several.
        subgroup_size: The size of subgroups. The default is the one that the kernel declares, or
            else 32.
    """
    return load_reference(path, Options(entry=entry, subgroup_size=subgroup_size))


def load_reference(path: files.Path, options: Options) -> Runnable:
    from vkrun.compilers import cached

    if not (isinstance(path, (str, os.PathLike)) and shaders.is_mlir(path)):
        raise InputError(
            f"the reference runs only .mlir files, and {name_of(path) or 'this'} is none"
        )
    if sys.platform == "linux":
        from vkrun.runtime.functions.reference import Reference

        program = cached.compile_reference(path, options)
        return Reference(program, checked_subgroup_size(options.subgroup_size))
    raise UnsupportedError("the reference runs only on Linux")
