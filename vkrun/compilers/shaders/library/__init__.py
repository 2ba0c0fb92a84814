"""What Slang lacks of HLSL, or computes wrongly, written in Slang.

A kernel imports these files as one module. Its declarations win over Slang's own, and lose to the
kernel's. Only the parts that a kernel names are compiled, since each takes time.
"""

import re
from collections.abc import Iterable
from pathlib import Path

from vkrun.compilers.shaders import workspace

MODULE = "vkrun_library"
IMPORT = f"import {MODULE};\n"
# A method cannot be overridden, so calls of these get another name.
RENAMING_MACROS = tuple(f"{x}=vkrun_{x}" for x in ("IncrementCounter", "DecrementCounter"))
_SCALAR = r"(bool|half|float|double|u?int|(float|u?int)\d+_t)"
_APPENDS = r"(Append|Consume)StructuredBuffer"
# Each part, with the names that call for it.
_FOR_BOTH = {
    "counters": r"(vkrun_)?(In|De)crementCounter",
    "intrinsics": r"AddUint64|and|asdouble|asu?int16|asuint|countbits|dot2add|dst|f16tof32|f32tof16"
    r"|firstbitlow|frexp|msad4|or|sign",
    "matrix_bits": r"countbits|firstbit(high|low)|reversebits",
    "thin_matrices": rf"{_SCALAR}(1x[1-4]|[2-4]x1)",
}
_FOR_HLSL = {
    "counters": _APPENDS,
    "append_consume": _APPENDS,
    "barrier": r"Barrier",
    "comparisons": r"vkrun_compared",
    "components": r"vkrun_components",
    "waves": r"Quad\w+|WaveActiveAllEqual|WaveMatch|WaveMultiPrefix\w+",
    "signed_atomics": r"InterlockedM(in|ax)",
    "stored_matrices": r"_MatrixStorage_ColMajor",
    "struct_casts": r"vkrun_struct_operand",
}


def parts_for_slang(text: str) -> list[str]:
    """Return the parts that a Slang kernel needs."""
    parts = _called_for(_FOR_BOTH, set(re.findall(r"\w+", text)))
    # Slang's own append buffers work unless they are given a binding.
    if re.search(rf"\b{_APPENDS}[^;]*\bregister\b|\bbinding\b[^;]*\b{_APPENDS}", text):
        parts += "counters", "append_consume"
    return parts


def parts_for_hlsl(words: Iterable[str]) -> list[str]:
    """Return the parts that an HLSL kernel with these identifiers needs."""
    distinct = set(words)
    return _called_for(_FOR_BOTH, distinct) + _called_for(_FOR_HLSL, distinct)


def write(folder: str, parts: Iterable[str]) -> None:
    """Write the module that `IMPORT` names."""
    paths = (
        Path(__file__).with_name(f"{part}.slang") for part in dict.fromkeys(["macros", *parts])
    )
    texts = (path.read_text("utf-8") for path in paths)
    workspace.write(folder, f"{MODULE}.slang", "\n".join(texts))


def _called_for(parts: dict[str, str], words: set[str]) -> list[str]:
    return [part for part, names in parts.items() if any(map(re.compile(names).fullmatch, words))]
