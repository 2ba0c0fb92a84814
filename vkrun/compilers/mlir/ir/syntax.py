"""Reading and writing MLIR's generic form. Both remember what they have seen: a model repeats."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from xdsl.context import Context
from xdsl.dialects import builtin
from xdsl.ir import Attribute, Block, BuiltinAttribute, Data, Operation, Region, SSAValue
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.mlir_lexer import MLIRTokenKind

T = TypeVar("T")
CONTEXT = Context(allow_unregistered=True)
CONTEXT.load_dialect(builtin.Builtin)
_PLAIN_LOCATION = re.compile(r'loc\("[^"\\]*":(\d+):(\d+)\)')
_BARE_NAME = re.compile(r"[A-Za-z_][\w$.]*", re.ASCII)
_NAME_KEY = "op_name__"  # Where xDSL keeps the name of an op that it does not know.


class AsWritten(Data[tuple[str, Attribute]], BuiltinAttribute):
    """An attribute of the form `name<...> : type`, whose middle is kept as text."""

    @classmethod
    def parse_parameter(cls, parser: Any) -> tuple[str, Attribute]:
        start = parser.parse_punctuation("<") and parser.pos
        while (end := parser._consume_token()).kind != MLIRTokenKind.GREATER:
            pass
        parser.parse_punctuation(":")
        return parser.lexer.input.content[start : end.span.start], parser.parse_type()

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data[0]}> : {self.data[1]}")

    def print_builtin(self, printer: Printer) -> None:
        printer.print_string(self.name)
        self.print_parameter(printer)


class RememberingParser(Parser):
    """xDSL's parser, which need not read the same types and attributes twice."""

    def __init__(self, text: str, file: str = "") -> None:
        super().__init__(CONTEXT, text)
        self._text, self._file = text, builtin.StringAttr(file)
        self._seen: dict[tuple[str, str], tuple[Any, int]] = {}

    def _remembered(self, parse: Callable[[], T]) -> T:
        """What is parsed here depends on nothing but the rest of the line, up to its location."""
        start = self.pos
        end = self._text.find("\n", start)
        place = self._text.rfind(" loc(", start, end)
        key = parse.__name__, self._text[start : end if place < 0 else place + 1]
        if key in self._seen:
            found, length = self._seen[key]
            self._resume_from(start + length)
        else:
            found = parse()
            if self.pos - start <= len(key[1]):
                self._seen[key] = found, self.pos - start
        return found  # type: ignore[no-any-return]

    def parse_optional_properties_dict(self) -> dict[str, Attribute]:
        return dict(self._remembered(super().parse_optional_properties_dict))

    def parse_function_type(self) -> builtin.FunctionType:
        return self._remembered(super().parse_function_type)

    def parse_optional_location(self) -> builtin.LocationAttr | None:
        """Whatever its form, keep only the first line and column that a location names."""
        if plain := _PLAIN_LOCATION.match(self._text, self.pos):
            self._resume_from(plain.end())
            return _location(self._file, *map(int, plain.groups()))
        if not self.parse_optional_characters("loc"):
            return None
        numbers, depth = [], 0
        while True:
            token = self._consume_token()
            depth += (token.text == "(") - (token.text == ")")
            if token.kind == MLIRTokenKind.INTEGER_LIT:
                numbers.append(int(token.text))
            if depth == 0:
                break
        return _location(self._file, *numbers[:2]) if numbers else builtin.UnknownLoc()


@functools.lru_cache(maxsize=1 << 14)
def _location(file: builtin.StringAttr, line: int, column: int) -> builtin.FileLineColLoc:
    return builtin.FileLineColLoc(file, builtin.IntAttr(line), builtin.IntAttr(column))


def spelled(value: Attribute) -> str:
    """Hashing an attribute takes as long as printing it, so its text is kept on the object."""
    known: dict[str, str] = value.__dict__
    if "_spelling" not in known:
        known["_spelling"] = str(value)
    return known["_spelling"]


def to_text(op: Operation) -> str:
    return "".join(_GenericWriter().op(op, ""))


class _GenericWriter:
    """It numbers values and blocks as it meets them."""

    def __init__(self) -> None:
        self._numbers: dict[SSAValue | Block, int] = {}

    def _name(self, value: SSAValue | Block) -> str:
        number = self._numbers.setdefault(value, len(self._numbers))
        return f"^bb{number}" if isinstance(value, Block) else f"%{number}"

    def op(self, op: Operation, indent: str) -> Iterator[str]:
        name = op.op_name.data if isinstance(op, builtin.UnregisteredOp) else op.name
        results, operands = (", ".join(map(self._name, x)) for x in (op.results, op.operands))
        yield f'{results}{" = " if results else ""}"{name}"({operands})'
        if op.successors:
            yield f"[{', '.join(map(self._name, op.successors))}]"
        if op.properties:
            yield f" <{_dictionary(op.properties)}>"
        for number, region in enumerate(op.regions):
            yield ", {\n" if number else " ({\n"
            yield from self._region(region, indent)
            yield indent + "}" + ")" * (number == len(op.regions) - 1)
        if attributes := {key: x for key, x in op.attributes.items() if key != _NAME_KEY}:
            yield f" {_dictionary(attributes)}"
        given, made = ([spelled(x.type) for x in each] for each in (op.operands, op.results))
        result = made[0] if len(made) == 1 and made[0][0] != "(" else f"({', '.join(made)})"
        yield f" : ({', '.join(given)}) -> {result} {spelled(op.location)}"

    def _region(self, region: Region, indent: str) -> Iterator[str]:
        for block in region.blocks:
            arguments = (
                f"{self._name(x)}: {spelled(x.type)} {spelled(x.location)}" for x in block.args
            )
            if block.args or block.is_empty or block is not region.first_block:
                yield f"{indent}{self._name(block)}({', '.join(arguments)}):\n"
            for op in block.ops:
                yield indent + "  "
                yield from self.op(op, indent + "  ")
                yield "\n"


def _dictionary(entries: Mapping[str, Attribute]) -> str:
    def entry(key: str, value: Attribute) -> str:
        key = key if _BARE_NAME.fullmatch(key) else spelled(builtin.StringAttr(key))
        return key if isinstance(value, builtin.UnitAttr) else f"{key} = {spelled(value)}"

    return f"{{{', '.join(entry(*each) for each in entries.items())}}}"
