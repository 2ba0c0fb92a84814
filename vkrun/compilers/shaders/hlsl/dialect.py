"""Respelling HLSL that Slang would refuse, or would read with another meaning."""

import itertools
import re
from collections.abc import Iterator, Sequence

from vkrun.compilers.shaders.hlsl import language, matrices
from vkrun.compilers.shaders.hlsl.tokens import (
    ASSIGNMENTS,
    Token,
    after_group,
    after_operand,
    items,
    outermost,
    statements,
    text_at,
    wrapped,
)

_SHAPE = r"([1-4](x[1-4])?)?"
# One means nothing in Vulkan. The other is implied by a texture and a sampler in one binding.
_NEEDLESS_ATTRIBUTE = re.compile(r"RootSignature \(|\[ vk :: combinedImageSampler \]", re.I)
_PUSHED = r"(.*\bpush_constant \] (?:\] )?)(?:const |uniform )*"
_LONG_MATRIX = re.compile(rf"< ({matrices.SCALAR}) , [1-4] , [1-4] >")
_FLOAT_LITERAL = re.compile(r"((?:\d+\.\d*|\.\d+)(?:e[-+]?\d+)?|\d+e[-+]?\d+)([fhl]?)", re.I)
_FLOAT_RANGE = 2.0**-149, 2.0**128
_STORAGE_CHANNELS = {"": "r", "1": "r", "2": "rg", "3": "rgba", "4": "rgba"}
_STORAGE_ELEMENTS = {"float": "32f", "half": "16f", "int": "32i", "uint": "32ui"}
_STORAGE_ELEMENTS |= {"int16_t": "16i", "uint16_t": "16ui", "float16_t": "16f"}
_STORAGE_ELEMENTS |= {"int32_t": "32i", "uint32_t": "32ui", "float32_t": "32f"}


def respell(tokens: list[Token], has_half: bool) -> list[Token]:
    """Return the same kernel in Slang's terms. Each new token is on the line of an old one."""
    tokens = [*_with_slang_names(tokens, has_half)]
    for step in (
        _with_packed_push_constants,
        _with_enums_as_integers,
        _with_image_formats,
        _with_double_literals,
        _with_mutating_methods,
        _with_checked_struct_casts,
        matrices.with_wrapped_comparisons,
        matrices.with_flattened_constructors,
    ):
        tokens = [*step(tokens)]
    return tokens


def unsuffixed_literals(tokens: Sequence[Token]) -> list[float]:
    """Return the floating-point literals whose type is that of the expression around them."""
    found = filter(None, (_FLOAT_LITERAL.fullmatch(token.text) for token in tokens))
    literals = [(float(literal[1]), literal[2].lower()) for literal in found]
    floats = {value for value, suffix in literals if suffix == "f"}
    return [value for value, suffix in literals if not suffix and value not in floats]


def initializer_places(tokens: Sequence[Token]) -> set[str]:
    """Return the lines that hold part of an initializer list."""
    starts = (n for n, x in enumerate(tokens) if x.text == "{" and text_at(tokens, n - 1) == "=")
    return {token.place for start in starts for token in tokens[start : after_group(tokens, start)]}


def _with_slang_names(tokens: list[Token], has_half: bool) -> Iterator[Token]:
    index = 0
    while index < len(tokens):
        token, before = tokens[index], text_at(tokens, index - 1)
        text, following = token.text, [each.text for each in tokens[index + 1 : index + 8]]
        index += 1
        if text == "unsigned":
            is_prefix = bool(following) and re.fullmatch(rf"int(\d+_t)?{_SHAPE}", following[0])
            text, index = (f"u{following[0]}", index + 1) if is_prefix else ("uint", index)
        elif text == "matrix" and _LONG_MATRIX.fullmatch(" ".join(following)):
            text, index = f"{following[1]}{following[3]}x{following[5]}", index + 7
        elif text == "[" and _NEEDLESS_ATTRIBUTE.match(" ".join(following)):
            index = after_group(tokens, index - 1)
            continue
        elif text == "class" and before != "enum":
            text = "struct"
        elif text.startswith("bool") and (text_at(tokens, index - 3), before) == ("sizeof", "("):
            text = re.sub(rf"bool(?={_SHAPE}$)", "uint", text)
        elif re.fullmatch(r"(?i)(0x[\da-f]+|\d+)u?l", text):  # In Slang, a long has 32 bits.
            text += text[-1]
        elif literal := _FLOAT_LITERAL.fullmatch(text):
            value, suffix = float(literal[1]), literal[2].lower()
            if value and not suffix and not _FLOAT_RANGE[0] <= value < _FLOAT_RANGE[1]:
                text += "L"
            elif suffix == "h" and not has_half:
                text = f"{literal[1]}f"
        text = re.sub(rf"^dword(?={_SHAPE}$)", "uint", language.with_full_precision(text))
        yield token._replace(
            text=text if has_half else re.sub(rf"^half(?={_SHAPE}$)", "float", text)
        )


def _with_packed_push_constants(tokens: list[Token]) -> Iterator[Token]:
    """Ask for push constants that are packed like a structured buffer, as DXC has them."""
    pending = ""  # The attribute and the type of a struct that is defined where it is pushed.
    for statement in statements(tokens):
        text, pending = pending + " ".join(token.text for token in statement), ""
        if found := re.match(rf"{_PUSHED}struct (\w+ )?(?=[{{:])", text):
            name = found[2] or "vkrun_Pushed "
            yield from statement[0].spelled(f"struct {name}")
            yield from statement[len(found[0].split()) :]
            yield from statement[-1].spelled(";")
            pending = found[1] + name
        elif found := re.fullmatch(
            rf"{_PUSHED}(?:ConstantBuffer < ([\w: ]+) >|([\w: ]+)) (\w+)(?: : .*)? ;", text
        ):
            kind = f"ConstantBuffer < {found[2] or found[3]} , ScalarDataLayout >"
            yield from statement[0].spelled(f"{found[1]} {kind} {found[4]} ;")
        else:
            yield from statement


def _with_enums_as_integers(tokens: list[Token]) -> Iterator[Token]:
    """Declare the values of a plain enum as constants. In Slang they would not be integers."""
    names, index = set(), 0
    while index < len(tokens):
        head = " ".join(each.text for each in tokens[index : index + 5])
        if found := re.match(r"enum (?:(\w+) )?(?:: (\w+) )?(?={)", head):
            start, kind, following = index + len(found[0].split()), found[2] or "int", "0"
            if found[1]:
                names.add(found[1])
                yield from tokens[index].spelled(f"typedef {kind} {found[1]} ;")
            index = after_group(tokens, start)
            for name, *value in items(tokens[start + 1 : index - 1]):
                yield from name.spelled(f"static const {kind} {name.text}")
                yield from value or name.spelled(f"= {following}")
                yield from name.spelled(";")
                following = f"{name.text} + 1"
            index += text_at(tokens, index) == ";"
        elif tokens[index].text in names and text_at(tokens, index + 1) == "::":
            index += 2
        else:
            yield tokens[index]
            index += 1


def _with_image_formats(tokens: list[Token]) -> Iterator[Token]:
    """Give each storage image the format of its element, as DXC does. An argument must match it.

    Without a format, many devices cannot read the image.
    """
    for statement in statements(tokens):
        text = " ".join(token.text for token in statement)
        found = re.search(r"\bRW(?:Buffer|Texture\w+) < (\w+?)([1-4]?) > \w+ [\[:,;]", text)
        element = found and _STORAGE_ELEMENTS.get(found[1])
        if found and element and not re.search(r"format \(|typedef|\( .*\bRW|{", text):
            name = _STORAGE_CHANNELS[found[2]] + element
            yield from statement[0].spelled(f'[ format ( "{name}" ) ]')
        yield from statement


def _with_double_literals(tokens: list[Token]) -> Iterator[Token]:
    """Make doubles of the literals that alone give a double its value: `double x = 1. / 3`."""
    doubles, has_doubles = set[int](), re.compile(rf"(double|float64_t){_SHAPE}").fullmatch
    for index, token in enumerate(tokens):
        if has_doubles(token.text):
            if text_at(tokens, index + 1) == "(":
                span = range(index + 1, after_group(tokens, index + 1))
            else:
                ends = (n for n in outermost(tokens, index) if tokens[n].text in ";,)")
                words = [each.text for each in tokens[index : next(ends, index)]]
                span = (
                    range(index + words.index("="), index + len(words))
                    if "=" in words
                    else range(0)
                )
            if all(has_doubles(x := tokens[n].text) or not x.isidentifier() for n in span):
                doubles.update(span)
    for index, token in enumerate(tokens):
        literal = _FLOAT_LITERAL.fullmatch(token.text) if index in doubles else None
        yield token._replace(text=f"{token.text}L") if literal and not literal[2] else token


def _with_mutating_methods(tokens: list[Token]) -> Iterator[Token]:
    """Mark the methods that write their own struct, which Slang allows only with that mark."""
    members, mutating, starts = {"this"}, set[str](), set[int]()
    for index, token in enumerate(tokens):
        if token.text != "struct":
            continue
        ends = (n for n in range(index, len(tokens)) if tokens[n].text in "{;)")
        if text_at(tokens, position := next(ends, -1)) != "{":
            continue
        methods, position = [], position + 1
        for member in statements(tokens[position : after_group(tokens, position - 1) - 1]):
            words = [member[n].text for n in outermost(member)]
            if words[-1] == "{" and "(" in words and "static" not in words:
                methods.append((position, words[words.index("(") - 1], member))
            elif words[-1] == ";":
                members |= {a for a, b in itertools.pairwise(words) if b in (",", ";", "[", ":")}
            position += len(member)
        for _ in methods:  # Each round finds the callers of those that the last one found.
            for start, name, method in methods:
                if _writes(method, members, mutating):
                    mutating.add(name)
                    starts.add(start)
    for index, token in enumerate(tokens):
        if index in starts:
            yield from token.spelled("[ mutating ]")
        yield token


def _writes(method: Sequence[Token], members: set[str], mutating: set[str]) -> bool:
    """Return whether a method assigns to a member of its struct, or calls a method that does."""
    for index in range(max(outermost(method)), len(method)):
        text, before = method[index].text, text_at(method, index - 1)
        if before != "." and (text in members or text in mutating):
            end = after_operand(method, index)
            calls = any(each.text in mutating for each in method[index:end])
            if calls or before in ("++", "--") or text_at(method, end) in ASSIGNMENTS:
                return True
    return False


def _with_checked_struct_casts(tokens: list[Token]) -> Iterator[Token]:
    """Send casts to structs through `library/struct_casts.slang`, which checks them."""
    structs = {b.text for a, b in itertools.pairwise(tokens) if a.text == "struct"}
    operands = [
        range(index + 2, after_operand(tokens, index + 2))
        for index, token in enumerate(tokens)
        if token.text in structs
        and (text_at(tokens, index - 1), text_at(tokens, index + 1)) == ("(", ")")
        and text_at(tokens, index - 2) != "sizeof"
        and re.match(r"(?!0(\.0*)?[fu]?$)[-\w(.]", text_at(tokens, index + 2))
    ]
    return wrapped(tokens, "vkrun_struct_operand", operands)
