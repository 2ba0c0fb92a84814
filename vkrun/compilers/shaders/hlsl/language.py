"""What vkrun settles about HLSL for either compiler: the entry point, `half` and the wave size."""

import re

from vkrun.base import files
from vkrun.base.errors import InputError, printable, quoted
from vkrun.compilers.options import Options
from vkrun.spirv.builder import ModuleBuilder
from vkrun.spirv.generated_grammar import Capability, Op
from vkrun.spirv.module import Module, names_of
from vkrun.spirv.requests import Requests

# DXC defines this macro when `half` has 16 bits. A user who sets it to 0 makes `half` a float.
HALF_MACRO = "__HLSL_ENABLE_16_BIT"
_WAVE_SIZES = "4", "8", "16", "32", "64", "128"
_MINIMUM_PRECISION = re.compile(r"min(?:16|12|10)(?=(?:float|int|uint)(?:[1-4](?:x[1-4])?)?$)")


def split_half_macro(options: Options) -> tuple[bool, list[str]]:
    """Return whether `half` has 16 bits, and the defines other than the one that says so."""
    others = [each for each in options.defines if not each.startswith(f"{HALF_MACRO}=")]
    return f"{HALF_MACRO}=0" not in options.defines, others


def with_full_precision(word: str) -> str:
    """Return `float4` for `min16float4`, and so on. Such types promise only a least precision."""
    found = _MINIMUM_PRECISION.match(word)
    return word[found.end() :] if found else word


def choose_entry(path: files.Path, code: str, entry: str | None) -> tuple[str, int | None]:
    """Return the name of the kernel in source without comments, and its `[WaveSize]`, if any."""
    heads = (x for x in re.split("[;{}]", code) if re.search(r"(?i)\[\s*numthreads\b", x))
    kernels = {name: head for head in heads for name in re.findall(r"\bvoid\s+(\w+)", head)}
    if entry is None and len(kernels) > 1:
        raise InputError(
            f"{files.shown(path)} has several entry points ({printable(', '.join(kernels))}): "
            "choose one with --entry or entry="
        )
    entry = entry or next(iter(kernels), "main")
    if not (entry.isidentifier() and re.search(rf"\b{entry}\b", code)):
        known = f"; it has: {printable(', '.join(kernels))}" if kernels else ""
        raise InputError(f"{files.shown(path)} has no entry point {quoted(entry)}{known}")
    size = re.search(r"(?i)\[\s*WaveSize\s*\(([^\]]*)\)\s*\]", kernels.get(entry, ""))
    if size and size[1].strip() not in _WAVE_SIZES:
        raise InputError(
            f"{files.shown(path)}: the WaveSize is {quoted(size[1].strip())}; it must be one of: "
            f"{', '.join(_WAVE_SIZES)}"
        )
    return entry, int(size[1]) if size else None


def with_wave_requests(module: Module, size: int | None) -> Module:
    """Return a module that asks for what HLSL promises of waves. Neither compiler passes it on."""
    capabilities = (names_of(Capability).get(x.capability, "") for x in module.find(Op.Capability))
    uses_waves = any(name.startswith("GroupNonUniform") for name in capabilities)
    builder = ModuleBuilder(module)
    builder.sources += Requests(size, reconverges=uses_waves).instructions()
    return builder.finish()
