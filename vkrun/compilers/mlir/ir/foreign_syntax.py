"""The custom forms of IREE's and torch-mlir's own ops, which MLIR's tools cannot parse."""

import re

from vkrun.compilers.mlir import foreign_dialects

ATTENTION = "iree_linalg_ext.attention"
SCANS, SCATTERS, SORTS, TOPKS = (
    tuple(f"{dialect}.{name}" for dialect in foreign_dialects.SUPPORTED)
    for name in ("scan", "scatter", "sort", "topk")
)
WITH_COMBINERS = *SCANS, *SCATTERS, *SORTS, *TOPKS  # Each has a region that works on elements.
_BLOCK = r"\{(?:[^{}]|\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\})*\}"
_TYPE = r"(?:![\w.$-]+|tensor<(?:[^<>]|<[^<>]*>)*>)"
_GROUP = r"\(([^:()]*):((?:[^()]|\([^()]*\))*)\)"
_ATTENTION = re.compile(
    rf'(?<!"){re.escape(ATTENTION)}\s*(?:attributes\s*)?({_BLOCK})\s*ins\s*{_GROUP}\s*outs\s*{_GROUP}'
    rf"(?:\s*({_BLOCK}))?(?:\s*->\s*\(?({_TYPE})\)?)?"
)
# One of `{name = value}`, `name(value)` and `name = [values]`.
_SETTING = rf"{_BLOCK}|\w+\s*\(\s*-?\w+\s*\)|\w+\s*=\s*\[[^\]]*\]"
_WITH_COMBINER = re.compile(
    rf'(?<!")({"|".join(map(re.escape, WITH_COMBINERS))})((?:\s*(?:{_SETTING}))*)'
    rf"(?:\s*ins\s*{_GROUP})?\s*outs\s*{_GROUP}\s*({_BLOCK})"
    rf"(?:\s*->\s*\(?({_TYPE}(?:\s*,\s*{_TYPE})*)\)?)?"
)
_STRING = r'"(?:\\.|[^"\\\n])*"'
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*")
_YIELD = re.compile(
    r'(?<!")((?:iree_linalg_ext|tm_tensor)\.yield)\s+(%[\w$.#-]+)\s*:\s*(!?\w+(?:<\w+>)?)'
)
_INDEX = re.compile(r'(?<!")iree_linalg_ext\.index\s+(\d+)\s*:\s*index')
# IREE's functions are written as MLIR's own are.
_FUNCTION_OP = re.compile(rf'("?)(?<![\w%@#!.$])util\.(func|return|call)\b(?!\.)\1|{_STRING}')


def in_generic_form(text: str) -> str:
    """Rewrite these ops in the generic form, which needs no dialect, and `util.func` as MLIR's.

    Every line keeps its number.
    """
    if "util.func" in text:
        text = _FUNCTION_OP.sub(lambda x: x.expand(r"\1func.\2\1") if x[2] else x[0], text)
    if not foreign_dialects.are_in(text):
        return text
    text = _COMMENT.sub(r"\1", text)
    text = _ATTENTION.sub(lambda found: _generic(ATTENTION, found[1], found), text)
    text = _WITH_COMBINER.sub(lambda found: _generic(found[1], _dictionary(found[2]), found), text)
    text = _YIELD.sub(r'"\1"(\2) : (\3) -> ()', text)
    return _INDEX.sub(r'"iree_linalg_ext.index"() {dim = \1} : () -> index', text)


def _dictionary(settings: str) -> str:
    """Return the settings that follow an op's name as one dictionary of attributes."""
    entries = (
        each[1:-1] if each[0] == "{" else each.replace("(", "=").replace(")", "")
        for each in re.findall(_SETTING, settings)
    )
    return f"{{{', '.join(filter(str.strip, entries))}}}"


def _generic(name: str, attributes: str, found: re.Match[str]) -> str:
    *_, inputs, input_types, outputs, output_types, region, results = found.groups("")
    operands, types = (
        ", ".join(filter(None, each)) for each in ((inputs, outputs), (input_types, output_types))
    )
    head = " ".join(f'"{name}"({operands})'.split())
    tail = " ".join(f"{attributes} : ({types}) -> ({results})".split())
    before = found[0].count("\n", 0, found[0].rindex(region)) if region else 0
    after = found[0].count("\n") - before - region.count("\n")
    return head + "\n" * before + f"({region})" * bool(region) + tail + "\n" * after
