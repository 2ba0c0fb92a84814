"""Changes to a file's text that must be made before MLIR parses it. Lines keep their numbers."""

import re

from xdsl.utils.exceptions import ParseError
from xdsl.utils.lexer import Input
from xdsl.utils.mlir_lexer import MLIRLexer, MLIRTokenKind

_STRING_OR_COMMENT = r'"(?:\\.|[^"\\])*"|//[^\n]*'
_FLOOR_DIVISION = re.compile(
    rf"{_STRING_OR_COMMENT}|(?<![\w%#@$^!.])floordiv\b(?P<divisor>[\s-]*(?:%[\w$.#-]+|\w*))"
)
_PAD = re.compile(r'"tensor\.pad"\([^()]*\) <\{(?!nofold)')


def without_locations(text: str) -> str:
    """Blank a file's own `loc(...)`, so that MLIR gives each op the place where it is written."""
    if "loc(" not in text:
        return text
    lexer, characters = MLIRLexer(Input(text, "")), list(text)
    before, depth = ["", ""], 0
    try:
        while (token := lexer.lex()).kind != MLIRTokenKind.EOF:
            # An alias, `#name = loc(...)`, can stay: nothing will refer to it.
            opens = token.text == "(" and before[1] == "loc" and before[0] != "="
            if depth or opens:
                depth += (token.text == "(") - (token.text == ")")
                start = text.rindex("loc", 0, token.span.start) if opens else token.span.start
                characters[start : token.span.end] = " " * (token.span.end - start)
            before = [before[1], token.text]
    except ParseError:
        return text  # MLIR has the better message.
    return "".join(characters)


def without_floor_divisions(text: str) -> str:
    """Respell each affine `e floordiv q` as `e * -1 ceildiv q * -1`.

    MLIR 22 takes `e + ((e floordiv q) * q - 1)` for `e mod q`, wherever such a sum arises.
    """
    pieces: list[str] = []
    done = 0
    for found in _FLOOR_DIVISION.finditer(text) if "floordiv" in text else ():
        if found["divisor"] is not None and found.start() >= done:
            end = _after_parentheses(text, found.end())
            divisor = without_floor_divisions(text[found.start("divisor") : end])
            pieces += text[done : found.start()], f"* -1 ceildiv{divisor} * -1"
            done = end
    return "".join([*pieces, text[done:]])


def _after_parentheses(text: str, start: int) -> int:
    depth = 0
    for position in range(start, len(text)):
        if not depth and text[position] != "(":
            return position
        depth += (text[position] == "(") - (text[position] == ")")
    return start


def with_unfoldable_pads(generic_text: str) -> str:
    """Mark each pad `nofold`, since MLIR deletes one that shifts and keeps its type."""
    return _PAD.sub(r"\g<0>nofold, ", generic_text)
