"""HLSL after preprocessing, as tokens that know their file and line."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from vkrun.base import files
from vkrun.compilers.shaders import slang_process, workspace
from vkrun.compilers.shaders.includes import COMMENT, STRING, SourceTree, alias
from vkrun.compilers.shaders.slang_process import SlangProcess

_PIECE = re.compile(
    rf"(?P<directive>^[ \t]*#(?:\\\n|{COMMENT}|{STRING}|[^\n])*)|(?P<comment>{COMMENT})"
    rf"|{STRING}|\w+|\\\n|\S",
    re.MULTILINE | re.DOTALL,
)
_PACK_MATRIX = re.compile(r"\s*#\s*pragma\s+pack_matrix\s*\(\s*(\w+)\s*\)")
_MARKER = re.compile(r"vkrun_at_(\d+)_(\d+)")
PACK_MATRIX = "vkrun_pack_matrix_"  # With the layout after it, it is the token for that pragma.
ASSIGNMENTS = {"=", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "<<=", ">>=", "++", "--"}
_PREFIXES = {"-", "+", "!", "~", "++", "--"}
_TEMPLATE = re.compile(r"vector|matrix|Load|Store|\w*Buffer(Load|Store)?|(RW)?Texture\w+")
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


class Token(NamedTuple):
    """A word, a literal or an operator, and its place in the user's files."""

    text: str
    file: int  # Its number in the source tree.
    line: int

    def spelled(self, text: str) -> list["Token"]:
        """Return tokens in the same place, one for each word of `text`."""
        return [self._replace(text=word) for word in text.split()]

    @property
    def place(self) -> str:
        return f"{alias(self.file)}:{self.line}"


def preprocess(
    slang: SlangProcess, path: files.Path, tree: SourceTree, defines: Sequence[str]
) -> list[Token]:
    """Return the tokens of a kernel and its headers.

    Slang's preprocessor drops lines and pragmas, so they go through it as markers.
    """
    named = (re.findall(r"#\s*define\s+(\w+)", text) for text in tree.texts)
    macros = {*(re.split(r"\W", each)[0] for each in defines)}.union(*named)
    tree.write_headers(slang.folder, lambda text, number: _marked(text, number, macros))
    text = f'#line 1 "{alias(0)}"\n{_marked(tree.text, 0, macros)}\n'
    source = workspace.write(slang.folder, "marked.slang", text)
    printed, report = slang.preprocess([*(f"-D{each}" for each in defines), source])
    if printed is None:
        raise workspace.compile_error(path, tree.restore_report(slang_process.errors_in(report)))
    tokens, file, line = [], 0, 1
    for word in re.findall(rf"{STRING}|'(?:\\.|[^'\\])'|\S+", printed):
        if marker := _MARKER.fullmatch(word):
            file, line = int(marker[1]), int(marker[2])
        else:
            tokens.append(Token(word, file, line))
    return tokens


def as_source(tokens: Iterable[Token]) -> str:
    """Return source in which each token is on the line that it came from."""
    pieces, place = [], None
    for token in tokens:
        if place != (token.file, token.line):
            place = token.file, token.line
            pieces.append(f'\n#line {token.line} "{alias(token.file)}"\n')
        pieces.append(token.text)
    return " ".join(pieces) + "\n"


def text_at(tokens: Sequence[Token], index: int) -> str:
    """Return a token's text, or an empty string outside the sequence."""
    return tokens[index].text if 0 <= index < len(tokens) else ""


def after_group(tokens: Sequence[Token], start: int) -> int:
    """Return the index after a token, or after its partner if it is an opening bracket."""
    depth = 0
    for index in range(start, len(tokens)):
        depth += (tokens[index].text in _CLOSERS) - (tokens[index].text in _CLOSERS.values())
        if depth <= 0:
            return index + 1
    return len(tokens)


def outermost(tokens: Sequence[Token], start: int = 0, stop: int | None = None) -> Iterator[int]:
    """Yield the index of each token that is not inside brackets. An opening bracket counts."""
    while start < (len(tokens) if stop is None else stop):
        yield start
        start = after_group(tokens, start)


def after_operand(tokens: Sequence[Token], start: int) -> int:
    """Return the index after an operand with its prefixes, members, subscripts and calls."""
    while text_at(tokens, start) in _PREFIXES:
        start += 1
    end = after_group(tokens, start)
    if text_at(tokens, start) == "(" and re.match(r"\w", text_at(tokens, end)):  # It is a cast.
        return after_operand(tokens, end)
    while (text := text_at(tokens, end)) in (".", "::", "[", "("):
        end = end + 2 if text in (".", "::") else after_group(tokens, end)
        is_template = text == "." and text_at(tokens, end - 1) == "Load"
        if is_template and text_at(tokens, end) == "<":
            end = next((n for n in range(end, len(tokens)) if tokens[n].text == "("), end)
    return min(end, len(tokens))


def statements(tokens: Sequence[Token]) -> Iterator[Sequence[Token]]:
    """Yield the declarations at the top level and in namespaces. Together they hold every token."""
    start = index = 0
    while index < len(tokens):
        text = tokens[index].text
        opens_namespace = text == "{" and tokens[start].text == "namespace"
        index = index + 1 if opens_namespace else after_group(tokens, index)
        if text in (";", "{", "}") or index == len(tokens):
            yield tokens[start:index]
            start = index


def items(tokens: Sequence[Token]) -> Iterator[Sequence[Token]]:
    """Yield the expressions between the commas of a list, and those of any braces in it."""
    templates = template_arguments(tokens)
    commas = [n for n in outermost(tokens) if tokens[n].text == "," and n not in templates]
    for start, stop in itertools.pairwise([-1, *commas, len(tokens)]):
        item = tokens[start + 1 : stop]
        if item:
            yield from items(item[1:-1]) if item[0].text == "{" else [item]


def template_arguments(tokens: Sequence[Token]) -> set[int]:
    """Return the indices of the angle brackets of HLSL's own templates, and of what is in them."""
    inside, depth = set(), 0
    for index, token in enumerate(tokens):
        depth += token.text == "<" and bool(_TEMPLATE.fullmatch(text_at(tokens, index - 1)))
        if depth:
            inside.add(index)
            depth = 0 if token.text in ";{" else max(depth - token.text.count(">"), 0)
    return inside


def wrapped(tokens: Sequence[Token], function: str, operands: Sequence[range]) -> Iterator[Token]:
    """Yield the tokens, with each of these runs of them as the argument of a call."""
    starts, stops = Counter(x.start for x in operands), Counter(x.stop for x in operands)
    for index, token in enumerate(tokens):
        yield from token.spelled(f"{function} ( " * starts[index])
        yield token
        yield from token.spelled(") " * stops[index + 1])


def _marked(text: str, file: int, macros: set[str]) -> str:
    """Return the text with a marker in front of each line of code. No line moves.

    The arguments of a macro get none, since it may paste them or turn them into strings.
    """
    line, position, depth, previous = 1, 0, 0, ""

    def mark(piece: re.Match[str]) -> str:
        nonlocal line, position, depth, previous
        word, is_first = piece[0], not previous or "\n" in text[position : piece.start()]
        if piece["comment"]:
            return word
        line += text.count("\n", position, piece.start())
        position, marker = piece.start(), f" vkrun_at_{file}_{line} "
        if piece["directive"]:
            pragma = _PACK_MATRIX.match(word)
            return f"{marker}{PACK_MATRIX}{pragma[1]}{word[pragma.end() :]}" if pragma else word
        starts_call = word == "(" and previous in macros
        is_free = is_first and not (depth or starts_call or previous == "\\\n")
        if depth or starts_call:
            depth += (word == "(") - (word == ")")
        previous = word
        return marker + word if is_free else word

    return _PIECE.sub(mark, text)
