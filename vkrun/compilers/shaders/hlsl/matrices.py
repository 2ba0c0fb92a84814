"""Rewriting HLSL's tokens for the uses of matrices that Slang lacks or gets wrong."""

import itertools
import re
from collections.abc import Iterator, Sequence

from vkrun.base.errors import InputError
from vkrun.compilers.shaders.hlsl.tokens import (
    ASSIGNMENTS,
    PACK_MATRIX,
    Token,
    after_group,
    items,
    outermost,
    statements,
    template_arguments,
    text_at,
    wrapped,
)

SCALAR = r"bool|half|float|double|u?int|(?:float|u?int)\d+_t"
_MATRIX = re.compile(rf"({SCALAR})([1-4])x([1-4])")
_COMPARISONS = {"==", "!=", "<", "<=", ">", ">="}
# What binds less tightly than a comparison, and so ends one of its sides.
_SEPARATORS = {
    *[",", ";", "?", ":", "&&", "||", "&", "|", "^", "return", "else"],
    *ASSIGNMENTS - {"++", "--"},
    *_COMPARISONS,
}


def take_matrix_layout(tokens: list[Token]) -> tuple[str, list[Token]]:
    """Return "row" or "column" for the default layout, and the tokens without its pragmas.

    Slang has one default for a whole module, so `#pragma pack_matrix` cannot change it halfway.
    """
    layout, matrices = "column", list[Token]()
    for index, token in enumerate(tokens):
        if token.text.startswith(PACK_MATRIX):
            wanted = token.text.removeprefix(PACK_MATRIX).removesuffix("_major")
            if wanted not in ("row", "column") or (matrices and wanted != layout):
                raise InputError(
                    f"{token.place}: Slang takes #pragma pack_matrix(row_major or column_major) "
                    "only before the first matrix: put the keyword on each matrix, or use DXC"
                )
            layout = wanted
        elif (shape := _MATRIX.fullmatch(token.text)) or token.text == "matrix":
            matrices.append(token)
            keyword = text_at(tokens, index - 1)
            by_rows = keyword == "row_major" or (layout == "row" and keyword != "column_major")
            if shape and by_rows and "1" in shape.group(2, 3):
                raise InputError(
                    f"{token.place}: Slang has no row-major {token.text}: use a vector, or DXC"
                )
    return layout, [each for each in tokens if not each.text.startswith(PACK_MATRIX)]


def with_integer_matrices_by_columns(tokens: Sequence[Token], layout: str) -> Iterator[Token]:
    """Rewrite the column-major integer matrices in buffers: see `library/stored_matrices.slang`."""
    stored = _types_in_memory(tokens)
    for index, token in enumerate(tokens):
        shape = _MATRIX.fullmatch(token.text) if index in stored else None
        if shape and re.match("bool|u?int", shape[1]) and "1" not in shape.group(2, 3):
            keyword = text_at(tokens, index - 1)
            if keyword == "column_major" or (layout == "column" and keyword != "row_major"):
                yield from token.spelled(
                    f"_MatrixStorage_ColMajor < {' , '.join(shape.groups())} >"
                )
                continue
        yield token


def _types_in_memory(tokens: Sequence[Token]) -> set[int]:
    """Return the indices of the tokens that may name the type of something in a buffer."""
    found, start = template_arguments(tokens), 0
    definitions = dict[str, list[int]]()
    for statement in statements(tokens):
        span, start = range(start, start + len(statement)), start + len(statement)
        top = [*outermost(tokens, span.start, span.stop)]
        words = [tokens[n].text for n in top]
        if "cbuffer" in words or "tbuffer" in words:
            found.update(span)
        elif "struct" in words[:-1] and words[-1] == "{":
            members = outermost(tokens, top[-1] + 1, span.stop - 1)
            fields = (n for n in members if text_at(tokens, n + 2) != "(")
            definitions[words[words.index("struct") + 1]] = [*top, *fields]
        elif "typedef" in words:
            definitions[[word for word in words if word.isidentifier()][-1]] = top
        elif words[-1] == ";" and not {"static", "groupshared", "("} & set(words):
            found.update(top)
    pending = list(found)
    for index in pending:  # The list grows meanwhile.
        pending += definitions.pop(tokens[index].text, [])
    return set(pending)


def with_wrapped_comparisons(tokens: Sequence[Token]) -> Iterator[Token]:
    """Wrap each side of a comparison that names a whole matrix: see `library/comparisons.slang`."""
    templates, names = template_arguments(tokens), set[str]()
    for index, token in enumerate(tokens):
        if _MATRIX.fullmatch(token.text) or token.text == "matrix" or token.text in names:
            start = next(n for n in itertools.count(index + 1) if n not in templates)
            if text_at(
                tokens, start
            ).isidentifier():  # It declares variables, a function or a type.
                ends = (n for n in outermost(tokens, start) if tokens[n].text in ";){")
                later = outermost(tokens, start, next(ends, start))
                names |= {tokens[start].text}
                names |= {tokens[n].text for n in later if tokens[n - 1].text == ","}

    def is_matrix(index: int) -> bool:
        text, following = tokens[index].text, text_at(tokens, index + 1)
        if following == "[":  # It may be an array of them.
            following = text_at(tokens, after_group(tokens, index + 1))
        return bool(text in names or _MATRIX.fullmatch(text)) and following not in ("[", ".")

    def sides(start: int, stop: int) -> Iterator[range]:
        level = [n for n in outermost(tokens, start, stop) if n not in templates]
        cuts = [start - 1, *(n for n in level if tokens[n].text in _SEPARATORS), stop]
        for before, after in itertools.pairwise(cuts):
            is_side = {text_at(tokens, before), text_at(tokens, after)} & _COMPARISONS
            if is_side and any(map(is_matrix, range(before + 1, after))):
                yield range(before + 1, after)
        for index in level:
            if (end := after_group(tokens, index)) > index + 1:
                yield from sides(index + 1, end - 1)

    return wrapped(tokens, "vkrun_compared", [*sides(0, len(tokens))] if names else [])


def with_flattened_constructors(tokens: Sequence[Token]) -> Iterator[Token]:
    """Build each matrix that is given vectors or matrices as `library/components.slang` says."""
    index = 0
    while index < len(tokens):
        token, shape = tokens[index], _MATRIX.fullmatch(tokens[index].text)
        is_list = [text_at(tokens, index + n) for n in (2, 3)] == ["=", "{"]
        start = index + (3 if is_list else 1)
        if shape and "1" not in shape.group(2, 3) and (is_list or text_at(tokens, start) == "("):
            end = after_group(tokens, start)
            parts = [*items(tokens[start + 1 : end - 1])]
            if 1 < len(parts) < int(shape[2]) * int(shape[3]):
                yield from tokens[index : start * is_list]
                yield from token.spelled(f"vkrun_components < {shape[1]} > ( )")
                for item in parts:
                    yield from item[0].spelled(". then (")
                    yield from with_flattened_constructors(item)
                    yield from item[-1].spelled(")")
                yield from tokens[end - 1].spelled(f". shaped < {shape[2]} , {shape[3]} > ( )")
                index = end
                continue
        yield token
        index += 1
