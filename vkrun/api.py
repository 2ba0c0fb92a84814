"""The entry points that join the compilers and the developer tools to the runtime.

Compilers, cases and tools are imported when first used, so that a host pays only for what it calls.
"""

import functools
import os
import sys
from _thread import allocate_lock
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from vkrun.backends import selection
from vkrun.base import files
from vkrun.base.collector import collector_paused
from vkrun.base.errors import InputError, KernelWarning, NoReferenceError, UnsupportedError, about
from vkrun.compilers import languages, shaders
from vkrun.compilers.languages import CompileFlags
from vkrun.runtime.device import PlainDevice
from vkrun.runtime.kernel import Kernel
from vkrun.runtime.launchable import Grid, Launchable, Push, Runnable
from vkrun.runtime.program import Program, Spec, checked_subgroup_size
from vkrun.spirv.analysis import reflect as reflection
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.interface import Reflection
from vkrun.spirv.parsing import parse

if TYPE_CHECKING:
    from vkrun.cases.case import Case, Step
    from vkrun.cases.running import ReadyCase
    from vkrun.compilers.weights import Weights
    from vkrun.devtools.timing import Trial
    from vkrun.executable import Executable

Source = files.Path | bytes | bytearray | memoryview
Samplers = Mapping[Any, str] | str
_NO_FLAGS = CompileFlags()


class Device(PlainDevice):
    """An open device. It closes at the end of a `with`, or when nothing uses it any more.

    `device` is an index or a part of a name; `backend` is "auto", "kompute" or "vulkan". Either
    defaults to its variable, VKRUN_DEVICE or VKRUN_BACKEND. `validate` turns the messages of the
    Khronos validation layer into errors. With `check`, which defaults to VKRUN_CHECK, a launch that
    the sanitizer finds fault with raises `CheckError`; "nan" also looks for new NaNs.
    """

    def __init__(
        self,
        device: int | str | None = None,
        *,
        backend: str | None = None,
        validate: bool = False,
        check: bool | str | None = None,
    ) -> None:
        given = str(int(check)) if isinstance(check, int) else check
        checks = selection.setting("VKRUN_CHECK", ("0", "1", "nan"), given) or "0"
        super().__init__(device, backend=backend, validate=validate)
        if folder := os.environ.get("VKRUN_CAPTURE"):
            from vkrun.devtools import capture

            capture.attach(self._engine, folder)
        if checks != "0":
            from vkrun.devtools.sanitizer import launches

            self._checks = True
            launches.attach(self._engine, seeks_nans=checks == "nan")


_defaults: dict[tuple[object, ...], Device] = {}
_default_locks = {os.getpid(): allocate_lock()}


def _default_device() -> Device:
    """The device of kernels that were given none: one for each process and choice of variables."""
    process = os.getpid()
    key = (
        process,
        *map(os.environ.get, ("VKRUN_DEVICE", "VKRUN_BACKEND", "VKRUN_MEMORY", "VKRUN_CHECK")),
    )
    with _default_locks.setdefault(process, allocate_lock()):
        if key not in _defaults or not _defaults[key]._engine.is_usable:
            _defaults[key] = Device()
        return _defaults[key]


class _Settings(NamedTuple):
    """All that `load` takes beside the source and the device."""

    entry: str | None = None
    spec: Spec | None = None
    flags: CompileFlags = _NO_FLAGS
    samplers: Samplers | None = None
    subgroup_size: int | None = None
    fast_math: bool = False
    pipeline: str | None = None
    dump_ir: files.Path | None = None
    source_lines: bool = False
    tune: bool | float = False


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
    """A callable kernel, from SPIR-V bytes or a file of SPIR-V, GLSL, HLSL, Slang or MLIR.

    `spec` gives specialization constants by name or id. `fast_math` lets the floats of a .mlir file
    depart from IEEE 754, and `pipeline` has passes to run on it first. `samplers` has texts such as
    "linear,repeat", by name. With `tune`, the first call searches the schedules of linalg ops: for
    a minute, or for that many seconds.
    """
    flags = languages.flags_from(defines, include_dirs, target_env)
    if not isinstance(pipeline, str | None):
        raise InputError('pipeline= takes a string, such as "builtin.module(cse)"')
    if not (isinstance(tune, int | float) and tune >= 0):
        raise InputError(f"tune= takes True, or a number of seconds; got {tune!r}")
    settings = _Settings(entry, spec, flags, samplers, subgroup_size, fast_math, pipeline)
    return _load(source, device, settings._replace(tune=tune))


def loads(text: str | bytes, *, language: str = "mlir", **options: Any) -> Launchable:
    """As `load`, for source in a string: "mlir", "glsl", "hlsl", "slang" or "spvasm"."""
    if not isinstance(text, (str, bytes)):
        raise InputError(f"loads takes source as a string, not a {type(text).__name__}")
    data = text.encode(errors="replace") if isinstance(text, str) else text
    return load(languages.inline("<string>", data, language), **options)


def _load(source: Source, device: PlainDevice | None, settings: _Settings) -> Launchable:
    if device is not None and not isinstance(device, PlainDevice):
        raise InputError(f"device= takes a vkrun.Device, such as vkrun.Device({device!r})")
    if isinstance(source, (str, os.PathLike)) and shaders.is_mlir(source):
        return _load_mlir(source, device or _default_device(), settings)
    if settings.fast_math or settings.tune or settings.pipeline is not None:
        what = "fast math" if settings.fast_math else "tuning" if settings.tune else "a pipeline"
        raise InputError(f"{what} is a setting of MLIR's lowering: leave it out for this kernel")
    checks = device._checks if device else os.environ.get("VKRUN_CHECK", "") not in ("", "0")
    code = _code_of(source, settings._replace(source_lines=settings.source_lines or checks))
    with about(_name_of(source)), collector_paused():
        program = Program(
            code, settings.entry, settings.spec, settings.samplers, settings.subgroup_size
        )
    if isinstance(source, (str, os.PathLike)) and languages.language_of(source) not in (
        None,
        "spvasm",
    ):
        program.origin = source
    return Kernel(program, device or _default_device())


def _load_mlir(path: files.Path, device: PlainDevice, settings: _Settings) -> Launchable:
    from vkrun.runtime.function import CompiledFunction
    from vkrun.runtime.temporaries import upload_weights

    shaders.refuse_flags(settings.flags, "MLIR")
    compile_, weights = _compiler_of(path, device, settings)
    executable = compile_()
    if executable.is_spirv:
        return _load(executable.modules[0], device, settings._replace(pipeline=None))
    if settings.spec or settings.samplers:
        raise InputError("a kernel from MLIR has no specialization constants and no samplers")
    if executable.host is not None:
        raise InputError(
            f"{files.shown(path)} is a host program: run it as `vkrun FILE` with no "
            "arguments, or name one of its other functions, or a gpu.func, as the entry point"
        )
    uploaded = upload_weights(executable, device, weights.data_of)

    def function_of(executable: "Executable") -> CompiledFunction:
        unfused = functools.partial(compile_, fuses=False)
        return CompiledFunction(executable, device, unfused, settings.subgroup_size, path, uploaded)

    if not settings.tune:
        return function_of(executable)
    from vkrun.devtools import tuning

    seconds = tuning.DEFAULT_SECONDS if settings.tune is True else settings.tune
    default = function_of(executable)
    return tuning.TunedFunction(default, lambda ranks: function_of(compile_(ranks=ranks)), seconds)


def compile_mlir(
    path: files.Path, device: PlainDevice | None, entry: str | None = None, **settings: Any
) -> "Executable":
    """With no device, every type is taken to be native."""
    compile_, weights = _compiler_of(path, device, _Settings(entry, **settings))
    executable = compile_()
    return executable._replace(host=executable.host and weights.appended_to(executable.host))


def _compiler_of(
    path: files.Path, device: PlainDevice | None, settings: _Settings
) -> tuple[Callable[..., "Executable"], "Weights"]:
    """It takes changes to the target. The file is read now, since it may change later."""
    import warnings

    from vkrun.compilers import cached
    from vkrun.compilers.mlir import target

    (text, weights), wanted = cached.read(path), target.ANY_DEVICE
    size = checked_subgroup_size(settings.subgroup_size)
    if device is not None:
        has, quirks = device._target, device._engine.selection.quirks
        wanted = target.of(
            has.capabilities,
            has.features,
            size if size and size in has.subgroup_sizes else has.subgroup_size,
            has.cooperative_matrices,
            quirks.miscompares_extended,
            quirks.runs_on_the_cpu,
            quirks.is_dependable or has.max_sized_subgroups > 0,
        )._replace(has_scalar_code=not quirks.lacks_scalar_code)
    wanted = wanted._replace(
        fast_math=bool(settings.fast_math),
        wanted_subgroup_size=size,
        merges_equal_kernels=not (settings.source_lines or (device and device._checks)),
    )

    def compile_(**changes: Any) -> "Executable":
        chosen, folder = wanted._replace(**changes), None if changes else settings.dump_ir
        executable = cached.compile_file(
            path, text, chosen, settings.entry, folder, settings.pipeline
        )
        for message in executable.warnings if "ranks" not in changes else ():
            warnings.warn(message, KernelWarning, stacklevel=4)
        return executable

    return compile_, weights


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
    return _reference(path, _Settings(entry, subgroup_size=subgroup_size))


def _reference(path: files.Path, settings: _Settings) -> Runnable:
    from vkrun.compilers import cached

    if not (isinstance(path, (str, os.PathLike)) and shaders.is_mlir(path)):
        raise InputError(
            f"the reference runs only .mlir files, and {_name_of(path) or 'this'} is none"
        )
    if sys.platform == "linux":
        from vkrun.runtime.reference import Reference

        program = cached.compile_reference(
            path, settings.entry, settings.dump_ir, settings.pipeline
        )
        return Reference(program, checked_subgroup_size(settings.subgroup_size))
    raise UnsupportedError("the reference runs only on Linux")


def reflect(
    source: Source,
    *,
    entry: str | None = None,
    defines: Mapping[str, object] | Sequence[str] | None = None,
    include_dirs: Sequence[files.Path] | None = None,
    target_env: str | None = None,
) -> Reflection:
    """The interface of a module. It needs no device. `entry` says what to compile of a source."""
    modules = modules_of(source, entry, languages.flags_from(defines, include_dirs, target_env))
    with about(_name_of(source)), collector_paused():
        found = [reflection.reflect(Analysis(parse(code))) for code in modules]
    return Reflection(
        max(module.version for module in found),
        tuple(dict.fromkeys(name for module in found for name in module.capabilities)),
        tuple(dict.fromkeys(name for module in found for name in module.extensions)),
        tuple(constant for module in found for constant in module.spec_constants),
        tuple(entry for module in found for entry in module.entry_points),
    )


def modules_of(
    source: Source, entry: str | None = None, flags: CompileFlags = _NO_FLAGS
) -> list[bytes]:
    """The SPIR-V of a source. An MLIR function has a module for each of its kernels."""
    if isinstance(source, (str, os.PathLike)) and shaders.is_mlir(source):
        shaders.refuse_flags(flags, "MLIR")
        return [*compile_mlir(source, None, entry).modules]
    return [_code_of(source, _Settings(entry, flags=flags))]


def flags_of(case: "Case", step: "Step") -> CompileFlags:
    folders = [os.path.join(case.folder, each) for each in step.include_dirs]
    return languages.flags_from(step.defines, folders, step.target_env)


def prepare_case(
    case: "Case",
    device: PlainDevice,
    dump_ir: str | None = None,
    source_lines: bool = False,
    tune: bool | float = False,
) -> "ReadyCase":
    from vkrun.cases.naming import split_prefix
    from vkrun.cases.running import ReadyCase

    def load_kernel(step: "Step", path: str, spec: Spec) -> Launchable:
        samplers = dict(map(split_prefix, step.samplers))
        settings = step.entry, spec, flags_of(case, step), samplers, step.subgroup_size
        lowering = step.fast_math, step.pipeline, dump_ir, source_lines, tune
        return _load(path, device, _Settings(*settings, *lowering))

    ready = ReadyCase(case, load_kernel, device._target.max_storage_bytes)
    for each in ready.steps if tune else ():  # Now, so that no timeout counts the search.
        each.kernel._tune(each.arguments)  # type: ignore[attr-defined]
    return ready


def prepare_reference(case: "Case", subgroup_size: int | None, dump_ir: str | None) -> "ReadyCase":
    from vkrun.cases.running import ReadyCase

    def load_kernel(step: "Step", path: str, spec: Spec) -> Runnable:
        size = step.subgroup_size or subgroup_size
        settings = _Settings(
            step.entry, subgroup_size=size, pipeline=step.pipeline, dump_ir=dump_ir
        )
        try:
            return _reference(path, settings)
        except InputError as error:
            raise NoReferenceError(str(error)) from None

    return ReadyCase(case, load_kernel, max_bytes=1 << 32)


def sweep(
    source: Source,
    *arguments: Any,
    spec: Mapping[Any, Sequence[Any]] | None = None,
    defines: Mapping[str, Any] | None = None,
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
    **options: Any,
) -> list["Trial"]:
    """Time every combination of the constants and the defines, and rank them: the fastest first.

    `expect` has the right results by argument position; a combination that fails it is not timed.
    A define that is no list keeps its one value. Other options are those of `load`.
    """
    from vkrun.devtools import timing

    fixed = dict(defines or {})
    swept = {name: x for name, x in fixed.items() if isinstance(x, (list, tuple, range))}
    spec = {} if spec is None and swept else spec
    if not isinstance(spec, Mapping):
        raise InputError("spec= takes a dict of names or ids, and the values to try for each")
    if both := swept.keys() & spec.keys():
        raise InputError(f"{min(both)} is both a specialization constant and a define")

    def load_with(choice: Mapping[Any, Any]) -> Launchable:
        constants = {key: value for key, value in choice.items() if key not in swept}
        chosen = fixed | {name: choice[name] for name in swept}
        return load(source, entry=entry, spec=constants, defines=chosen, device=device, **options)

    launch = {"grid": grid, "threads": threads, "push": push}
    choices, tolerance = {**spec, **swept}, (rtol, atol, ulp)
    return timing.sweep(load_with, arguments, launch, choices, expect, tolerance, repeats, flops)


def _code_of(source: Source, settings: _Settings) -> bytes:
    if isinstance(source, (str, os.PathLike)):
        return shaders.read_spirv(source, settings.source_lines, settings.flags, settings.entry)
    shaders.refuse_flags(settings.flags, "SPIR-V")
    try:
        return memoryview(source).tobytes()
    except TypeError:
        raise InputError(f"a kernel is a path or bytes, not a {type(source).__name__}") from None


def _name_of(source: Source) -> str | None:
    return files.shown(source) if isinstance(source, (str, os.PathLike)) else None
