"""The passes that a user gives: a pipeline, and a transform schedule in the file."""

from collections.abc import Iterator

SCHEDULE = "transform-interpreter"
_TOP = "builtin.module("


def whole(pipeline: str) -> str:
    """Return a pipeline with its anchor. A bare list of passes runs on the module."""
    text = pipeline.strip()
    return text if text.replace(" ", "").startswith((_TOP, "any(")) else f"{_TOP}{text})"


def applies_schedule(pipeline: str | None) -> bool:
    return any(name.startswith(SCHEDULE) for name, _ in prefixes(pipeline or ""))


def with_schedule(pipeline: str | None) -> str:
    head = whole(pipeline or "").removesuffix(")").rstrip()
    return f"{head}{'' if head.endswith('(') else ','}{SCHEDULE})"


def prefixes(pipeline: str) -> Iterator[tuple[str, str]]:
    """Yield each pass with its options, and the pipeline that ends with it."""
    text, start, depth, braces, quote = whole(pipeline), 0, 0, 0, ""
    for position, character in enumerate(text):
        if quote:
            quote = "" if character == quote else quote
        elif character in "'\"":
            quote = character
        elif character in "{}":
            braces += 1 if character == "{" else -1
        elif character in "()," and not braces:
            if character != "(" and (name := text[start:position].strip()):
                yield name, text[:position] + ")" * depth
            depth += (character == "(") - (character == ")")
            start = position + 1
