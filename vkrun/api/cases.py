"""Loading the kernels of a case."""

import os
from typing import TYPE_CHECKING

from vkrun.api.loading import load_reference, load_with_settings
from vkrun.api.settings import LoadSettings
from vkrun.base.errors import InputError, NoReferenceError
from vkrun.compilers import languages
from vkrun.compilers.languages import CompileFlags
from vkrun.runtime.device.plain_device import PlainDevice
from vkrun.runtime.kernels.launchable import Launchable, Runnable
from vkrun.runtime.launch.program import Spec

if TYPE_CHECKING:
    from vkrun.cases.case import Case, Step
    from vkrun.cases.running import ReadyCase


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
    from vkrun.cases import migration
    from vkrun.cases.naming import split_prefix
    from vkrun.cases.running import ReadyCase

    def load_kernel(step: "Step", path: str, spec: Spec) -> Launchable:
        samplers = dict(map(split_prefix, step.samplers))
        settings = step.entry, spec, flags_of(case, step), samplers, step.subgroup_size
        lowering = step.fast_math, step.pipeline, dump_ir, source_lines, tune
        stored = migration.keeps_split_defaults(case)
        return load_with_settings(
            path, device, LoadSettings(*settings, *lowering, keeps_split_defaults=stored)
        )

    ready = ReadyCase(case, load_kernel, device._target.max_storage_bytes)
    for each in ready.steps if tune else ():  # Now, so that no timeout counts the search.
        each.kernel._tune(each.arguments)  # type: ignore[attr-defined]
    return ready


def prepare_reference(case: "Case", subgroup_size: int | None, dump_ir: str | None) -> "ReadyCase":
    from vkrun.cases.running import ReadyCase

    def load_kernel(step: "Step", path: str, spec: Spec) -> Runnable:
        size = step.subgroup_size or subgroup_size
        settings = LoadSettings(
            step.entry, subgroup_size=size, pipeline=step.pipeline, dump_ir=dump_ir
        )
        try:
            return load_reference(path, settings)
        except InputError as error:
            raise NoReferenceError(str(error)) from None

    return ReadyCase(case, load_kernel, max_bytes=1 << 32)
