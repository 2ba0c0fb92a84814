"""The custom form of IREE's attention op, which MLIR's own tools cannot parse."""

import re

NAME = "iree_linalg_ext.attention"
_BLOCK = r"\{(?:[^{}]|\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\})*\}"
_TYPE = r"(?:![\w.$-]+|tensor<(?:[^<>]|<[^<>]*>)*>)"
_GROUP = r"\(([^:()]*):((?:[^()]|\([^()]*\))*)\)"
_CUSTOM = re.compile(
    rf'(?<!"){re.escape(NAME)}\s*(?:attributes\s*)?({_BLOCK})\s*ins\s*{_GROUP}\s*outs\s*{_GROUP}'
    rf"(?:\s*({_BLOCK}))?(?:\s*->\s*\(?({_TYPE})\)?)?"
)
_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|//[^\n]*')
_YIELD = re.compile(r'(?<!")iree_linalg_ext\.yield\s+(%[\w$.#-]+)\s*:\s*(!?\w+)')
_INDEX = re.compile(r'(?<!")iree_linalg_ext\.index\s+(\d+)\s*:\s*index')


def in_generic_form(text: str) -> str:
    """The generic form needs no dialect. Every line keeps its number."""
    if NAME not in text:
        return text

    def generic(found: re.Match[str]) -> str:
        attributes, inputs, input_types, output, output_type, region, result = found.groups("")
        head = " ".join(f'"{NAME}"({inputs}, {output})'.split())
        tail = " ".join(f"{attributes} : ({input_types}, {output_type}) -> ({result})".split())
        before = text.count("\n", found.start(), found.start(6)) if region else 0
        after = found[0].count("\n") - before - region.count("\n")
        return head + "\n" * before + f"({region})" * bool(region) + tail + "\n" * after

    text = _COMMENT.sub(r"\1", text)
    text = _CUSTOM.sub(generic, text)
    text = _YIELD.sub(r'"iree_linalg_ext.yield"(\1) : (\2) -> ()', text)
    return _INDEX.sub(r'"iree_linalg_ext.index"() {dim = \1} : () -> index', text)
