"""Compiling an MLIR file to a model file, and choosing from one what a device runs."""

import contextlib
import dataclasses
import functools
import hashlib
import warnings
from collections.abc import Iterator, Sequence, Set

from vkrun.api.compilation import target_of
from vkrun.base import files
from vkrun.base.errors import InputError, KernelWarning, MissingFeatureError, quoted
from vkrun.compilers.mlir import target as targets
from vkrun.compilers.mlir.target import CompileTarget
from vkrun.compilers.options import Options, refuse_shader_options
from vkrun.executable import model_file
from vkrun.executable.function import Executable
from vkrun.executable.model_file import ModelFile, Variant
from vkrun.instruments.loop_limit import LOOP_BUDGET
from vkrun.runtime.device.engine import Engine
from vkrun.runtime.launch.program import checked_subgroup_size

_WIDE_INTEGERS = frozenset(["Int64", "Int64Atomics"])
_NARROW_TYPES = {"Int8", "Int16", "Float16", "StorageBuffer8BitAccess", "StorageBuffer16BitAccess"}


def compile_model(
    path: files.Path, output: files.Path, engines: Sequence[Engine], options: Options
) -> None:
    """Write every public function of a file, for these devices and for any other."""
    from vkrun.compilers import cached

    refuse_shader_options(options, "MLIR")
    files.check_writable(output)
    size = checked_subgroup_size(options.subgroup_size)
    options = dataclasses.replace(options, subgroup_size=size, makes_assumptions=True)
    text, weights = cached.read(path)
    names = [options.entry] if options.entry else cached.entry_points(path, text)
    variants: list[tuple[Variant, Executable]] = []
    for name in names or (None,):  # With none, the compiler says what is missing.
        compiled = _Function(path, text, dataclasses.replace(options, entry=name)).variants(engines)
        for message in compiled[0][1].warnings:
            warnings.warn(message, KernelWarning, stacklevel=2)
        variants += ((variant, each._replace(warnings=())) for variant, each in compiled)
        options = dataclasses.replace(options, dump_ir=None)
    write = functools.partial(model_file.write, variants=variants, resources=weights)
    files.write_atomically(output, write)


class _Function:
    """Compiles one function for one target after another. Only the first is dumped."""

    def __init__(self, path: files.Path, text: str, options: Options) -> None:
        self._path, self._text, self._options = path, text, options

    def variants(self, engines: Sequence[Engine]) -> list[tuple[Variant, Executable]]:
        """Return a variant for each device, and then the portable ones."""
        found = []
        for engine in engines:
            target = target_of(engine.target, engine.quirks, self._options)
            found.append((_digest_of(target), engine.info.name, self._compile(target)))
        found += [(kind, "", each) for kind in ("gpu", "cpu") for each in self._portable(kind)]
        return [(Variant(x.name, target, x.features, device), x) for target, device, x in found]

    def _portable(self, kind: str) -> Iterator[Executable]:
        """Yield the function with native narrow types, and with emulated ones if it has any.

        i64 is emulated in both, if it can be. Exporters use it for little but indices, and another
        variant for its sake would double the time to compile a model.
        """
        target = targets.portable(is_cpu=kind == "cpu")._replace(loop_budget=LOOP_BUDGET)

        def without(names: Set[str]) -> Executable:
            kept = tuple(each for each in target.capabilities if each not in names)
            return self._compile(target._replace(capabilities=kept))

        left_out = _WIDE_INTEGERS
        try:
            native = without(left_out)
        except MissingFeatureError:
            native = without(left_out := frozenset())
        yield native
        if _NARROW_TYPES & {*native.features}:
            with contextlib.suppress(MissingFeatureError):
                yield without(left_out | _NARROW_TYPES)

    def _compile(self, target: CompileTarget) -> Executable:
        from vkrun.compilers import cached

        compiled = cached.compile_file(self._path, self._text, target, self._options)
        self._options = dataclasses.replace(self._options, dump_ir=None)
        if not isinstance(compiled, Executable):
            raise InputError(
                f"{files.shown(self._path)} is a host program or SPIR-V, and a model file holds "
                "functions: name one with --entry, or write the kernels to a .spv file"
            )
        return compiled


def _digest_of(target: CompileTarget) -> str:
    return hashlib.sha256(ascii(target).encode()).hexdigest()


def executable_for(model: ModelFile, engine: Engine | None, options: Options) -> Executable:
    """Return the first variant of a function that suits a device, or with None a portable one."""
    refuse_shader_options(options, "a model file")
    if options.fast_math or options.tune or options.pipeline is not None or options.dump_ir:
        raise InputError(
            f"{model.shown} is compiled already: fast math, tuning, a pipeline and --dump-ir are "
            "for its source"
        )
    variants = model.variants_of(options.entry)
    kind = "cpu" if engine and engine.quirks.runs_on_the_cpu else "gpu"
    suited = [each for each in variants if each.target == kind]
    if engine:
        own = _digest_of(target_of(engine.target, engine.quirks, options))
        suited = [each for each in variants if each.target in (own, kind)]
        offered = engine.target.capabilities
        # If none has all its features, the one that needs the fewest is refused by their names.
        suited = [x for x in suited if x.target == own or offered >= {*x.features}] or suited[-1:]
    if not suited:
        raise InputError(f"{model.shown} is damaged: it has no portable code")
    executable = model.executable_of(suited[0])
    if options.subgroup_size not in (None, executable.subgroup_size):
        raise InputError(
            f"{quoted(executable.name)} is compiled already: give the size of its subgroups to "
            "`vkrun compile`"
        )
    return executable
