"""The interface of a source, over all of its modules."""

from collections.abc import Mapping, Sequence

from vkrun.api.compilation import modules_of
from vkrun.api.sources import Source, name_of
from vkrun.base import files
from vkrun.base.collector import collector_paused
from vkrun.base.errors import InputError, about
from vkrun.compilers.options import Options, define_texts, folder_texts
from vkrun.spirv.analysis import reflection as reflection
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.interface import Reflection
from vkrun.spirv.parsing import parse
from vkrun.spirv.passes.specialization import with_one_default


def reflect(
    source: Source,
    *,
    entry: str | None = None,
    defines: Mapping[str, object] | Sequence[str] | None = None,
    include_dirs: Sequence[files.Path] | None = None,
    target_env: str | None = None,
) -> Reflection:
    """Return the interface of a module.

    It needs no device. `entry` says what to compile of a source.
    """
    options = Options(
        entry=entry,
        defines=define_texts(defines),
        include_dirs=folder_texts(include_dirs),
        target_env=target_env,
    )
    return reflect_source(source, options)


def reflect_source(source: Source, options: Options) -> Reflection:
    """Return the interface of a source, merged over all of its modules."""
    modules = modules_of(source, options)
    with about(name_of(source)), collector_paused():
        found = [reflection.reflect(_as_loaded(Analysis(parse(code)))) for code in modules]
    return Reflection(
        max(module.version for module in found),
        tuple(dict.fromkeys(name for module in found for name in module.capabilities)),
        tuple(dict.fromkeys(name for module in found for name in module.extensions)),
        tuple(constant for module in found for constant in module.spec_constants),
        tuple(entry for module in found for entry in module.entry_points),
    )


def _as_loaded(analysis: Analysis) -> Analysis:
    try:
        return with_one_default(analysis, None)
    except InputError:  # A launch must give that constant a value, but the rest can be described.
        return analysis
