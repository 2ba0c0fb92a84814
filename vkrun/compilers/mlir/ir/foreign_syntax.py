"""The custom forms of IREE's attention and torch-mlir's scan, which MLIR's tools cannot parse."""

import re

from vkrun.base.errors import InputError

ATTENTION, SCAN = "iree_linalg_ext.attention", "tm_tensor.scan"
_BLOCK = r"\{(?:[^{}]|\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\})*\}"
_TYPE = r"(?:![\w.$-]+|tensor<(?:[^<>]|<[^<>]*>)*>)"
_GROUP = r"\(([^:()]*):((?:[^()]|\([^()]*\))*)\)"
_ATTENTION = re.compile(
    rf'(?<!"){re.escape(ATTENTION)}\s*(?:attributes\s*)?({_BLOCK})\s*ins\s*{_GROUP}\s*outs\s*{_GROUP}'
    rf"(?:\s*({_BLOCK}))?(?:\s*->\s*\(?({_TYPE})\)?)?"
)
_SCAN = re.compile(
    rf'(?<!"){re.escape(SCAN)}\s*(?:{_BLOCK}\s*)?dimension\s*\((\d+)\)\s*inclusive\s*\((true|false)\)'
    rf"\s*ins\s*{_GROUP}\s*outs\s*{_GROUP}\s*({_BLOCK})\s*->\s*\(?({_TYPE}\s*,\s*{_TYPE})\)?"
)
_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|//[^\n]*')
_YIELD = re.compile(r'(?<!")((?:iree_linalg_ext|tm_tensor)\.yield)\s+(%[\w$.#-]+)\s*:\s*(!?\w+)')
_INDEX = re.compile(r'(?<!")iree_linalg_ext\.index\s+(\d+)\s*:\s*index')


def refuse_others(text: str, file: str) -> None:
    """Refuse torch-mlir's other ops by name. MLIR would only say that it lacks their dialect."""
    code = _COMMENT.sub("", text) if "tm_tensor." in text else ""
    if found := re.search(r"\btm_tensor\.(?!scan\b|yield\b)\w+", code):
        line = code.count("\n", 0, found.start()) + 1
        raise InputError(
            f"{file}:{line}: cannot lower {found[0]}: of torch-mlir's own ops, vkrun has only the "
            "scan, so leave sort, topk, index_put and scatter out of the export"
        )


def is_in(text: str) -> bool:
    return ATTENTION in text or SCAN in text


def in_generic_form(text: str) -> str:
    """Rewrite these ops in the generic form, which needs no dialect.

    Every line keeps its number.
    """
    if not is_in(text):
        return text
    text = _COMMENT.sub(r"\1", text)
    text = _ATTENTION.sub(lambda found: _generic(ATTENTION, found[1], found), text)
    attributes = r"{dimension = \1, inclusive = \2}"
    text = _SCAN.sub(lambda found: _generic(SCAN, found.expand(attributes), found), text)
    text = _YIELD.sub(r'"\1"(\2) : (\3) -> ()', text)
    return _INDEX.sub(r'"iree_linalg_ext.index"() {dim = \1} : () -> index', text)


def _generic(name: str, attributes: str, found: re.Match[str]) -> str:
    *_, inputs, input_types, outputs, output_types, region, results = found.groups("")
    head = " ".join(f'"{name}"({inputs}, {outputs})'.split())
    tail = " ".join(f"{attributes} : ({input_types}, {output_types}) -> ({results})".split())
    before = found[0].count("\n", 0, found[0].rindex(region)) if region else 0
    after = found[0].count("\n") - before - region.count("\n")
    return head + "\n" * before + f"({region})" * bool(region) + tail + "\n" * after
