"""C's format strings, with the vectors that GLSL adds."""

import re
from collections.abc import Sequence

from vkrun.base.integers import wrap

# A vector's length may stand before or after the precision.
_IN_C = (
    r"%%|%(?:v[234])?([-+ #0]*(?:\*|\d{0,3})(?:\.(?:\*|\d{0,3}))?)(?:v[234])?"
    r"(hh?|ll?|[zjt])?([a-zA-Z])"
)
_IN_GLSL = _IN_C + r"(?:(?<=[ux])l)?"  # There a long may also be "%ul".
_NARROWED = {"hh": 8, "h": 16}


def format_message(text: str, values: Sequence[tuple[int, Sequence[float]]], is_glsl: bool) -> str:
    """Return the text that printf gives. Each value is its scalars' size in bytes, and those."""
    remaining = iter(values)

    def replaced(found: re.Match[str]) -> str:
        if found[0] == "%%":
            return "%"
        flags = re.sub(r"\*", starred, found[1]).partition(".-")[0]
        size, lanes = next(remaining, (0, ()))
        bits = _NARROWED.get(found[2], 8 * size)
        return ", ".join(_number(flags, found[3], lane, bits) for lane in lanes) or found[0]

    def starred(star: re.Match[str]) -> str:
        """Return a width or a precision that is given as an argument."""
        [number, *_] = next(remaining, (0, [0]))[1]
        return str(max(-999, min(wrap(number, 32), 999))) if isinstance(number, int) else ""

    return re.sub(_IN_GLSL if is_glsl else _IN_C, replaced, text)


def _number(flags: str, kind: str, value: float, bits: int) -> str:
    """Format one number. One of the wrong kind is shown as what it is, unlike in C."""
    if kind in "aA":
        return float(value).hex()
    if kind in "eEfFgG" or isinstance(value, float):
        return f"%{flags}{kind if kind in 'eEfFgG' else 'g'}" % value
    unsigned = int(value) % (1 << bits)
    if kind == "c":
        return f"%{flags}c" % (unsigned % 256)
    if kind not in "uoxXp":
        return f"%{flags}d" % wrap(unsigned, bits)
    if "#" in flags and (kind == "o" or not unsigned):  # Python's prefixes are not C's here.
        plain = flags.replace("#", "").partition(".")[0]
        return f"%{plain}.{len(f'{unsigned:o}') + bool(unsigned)}o" % unsigned
    return f"%{flags}{'#x' if kind == 'p' else kind.replace('u', 'd')}" % unsigned
