"""Parsing the generic form that mlir-opt prints, into xDSL's IR."""

import functools
import re
from collections.abc import Callable
from typing import Any, TypeVar

from xdsl.context import Context
from xdsl.dialects import builtin
from xdsl.ir import Attribute, Block, Operation
from xdsl.ir.affine import AffineMap
from xdsl.parser import Parser
from xdsl.utils.exceptions import ParseError
from xdsl.utils.mlir_lexer import MLIRTokenKind

from vkrun.base.errors import InputError, printable
from vkrun.compilers.mlir.ir import affine_maps
from vkrun.compilers.mlir.ir.constants import Blob, Dense

T = TypeVar("T")
CONTEXT = Context(allow_unregistered=True)
CONTEXT.load_dialect(builtin.Builtin)
_UNKNOWN = builtin.UnknownLoc()
_PLAIN_LOCATION = re.compile(r'loc\("[^"\\]*":(\d+):(\d+)\)')
_PLAIN_OR_UNKNOWN = rf"(?:{_PLAIN_LOCATION.pattern}|loc\(unknown\))"
# An op on one line: its result, its name, its operands, all else, and its line and column.
_SIMPLE_OP = re.compile(rf'(?:%(\d+) = )?("[\w.]+")\(([%\w, ]*)\)( .*) {_PLAIN_OR_UNKNOWN}\n')
_SCALAR_ARGUMENT = re.compile(rf"%(\w+): (\w+) {_PLAIN_OR_UNKNOWN}")
_SCALAR_ARGUMENTS = re.compile(rf"\((?:{_SCALAR_ARGUMENT.pattern}(?:, )?)+\)(?=:\n)")


def parse(text: str, file: str) -> Operation:
    try:
        return _GenericParser(text, file).parse_module()
    except ParseError as error:
        line = text[text.rfind("\n", 0, error.span.start) + 1 :].partition("\n")[0].strip()
        raise InputError(f"{file}: cannot read {printable(line[:200])}: {error.msg}") from None


@functools.lru_cache(maxsize=4096)
def attribute(text: str) -> Attribute:
    """Return the attribute or the type that this MLIR text spells."""
    return _GenericParser(text).parse_attribute()


class _GenericParser(Parser):
    """xDSL's parser, made fast for models, and with our own constants and affine maps."""

    def __init__(self, text: str, file: str = "") -> None:
        super().__init__(CONTEXT, text)
        self._text, self._file = text, builtin.StringAttr(file)
        self._seen: dict[tuple[str, str], tuple[Any, int]] = {}
        self._templates: dict[tuple[str, str], Operation] = {}

    def parse_operation(self) -> Operation:
        """Parse an op. One that differs from an earlier one only in its values is a copy of it."""
        if not (found := _SIMPLE_OP.match(self._text, self.pos)):
            return super().parse_operation()
        result, name, names, rest, line, column = found.groups()
        operands = [self.ssa_values.get(each[1:]) for each in names.split(", ") if each]
        like = self._templates.get((name, rest))
        if like is None or not all(operands) or result in self.forward_ssa_references:
            op = super().parse_operation()
            if not op.regions:
                self._templates[name, rest] = op
            return op
        op = type(like).create(
            operands=[each[0] for each in operands if each],
            result_types=like.result_types,
            properties=dict(like.properties),
            attributes=dict(like.attributes),
            location=self._location_at(line, column),
        )
        if result:
            self.ssa_values[result] = op.results
        self._resume_from(found.end())
        return op

    def _parse_optional_block_arg_list(self, block: Block) -> Any:
        """Parse a block's arguments. Those of a linalg op's body need no lexer."""
        found = _SCALAR_ARGUMENTS.match(self._text, self.pos)
        if not found or self.forward_ssa_references:
            return super()._parse_optional_block_arg_list(block)
        for name, type_, *place in _SCALAR_ARGUMENT.findall(found[0]):
            location = self._location_at(*place)
            self.ssa_values[name] = (block.insert_arg(attribute(type_), len(block.args), location),)
        self._resume_from(found.end())
        return block

    def _location_at(self, line: str | None, column: str | None) -> builtin.LocationAttr:
        return _location(self._file, int(line), int(column)) if line and column else _UNKNOWN

    def _memoised(self, parse: Callable[[], T]) -> T:
        """Return what `parse` gives, without running it again on text that it has seen.

        The result depends on nothing but the rest of the line, up to the op's location.
        """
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
        return dict(self._memoised(super().parse_optional_properties_dict))

    def parse_function_type(self) -> builtin.FunctionType:
        return self._memoised(super().parse_function_type)

    def parse_optional_location(self) -> builtin.LocationAttr | None:
        """Parse a location of any form, and keep only the first line and column that it names."""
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
        return _location(self._file, *numbers[:2]) if numbers else _UNKNOWN

    def parse_affine_map(self) -> AffineMap:
        return affine_maps.SemiAffineParser(self._parser_state).parse_affine_map()

    def _parse_memref_attrs(self) -> Any:
        type_ = super()._parse_memref_attrs()
        is_ranked = isinstance(type_, builtin.MemRefType)
        return affine_maps.with_strided_layout(type_) if is_ranked else type_  # type: ignore[arg-type]

    def _parse_builtin_dense_attr(self) -> Any:
        return Dense(self._parse_literal())

    def _parse_builtin_dense_resource_attr(self) -> Any:
        return Blob(self._parse_literal())

    def _parse_literal(self) -> tuple[str, Attribute]:
        """Parse `<...> : type`, and return the text in the brackets and the type."""
        self.parse_punctuation("<")
        start = self.pos
        while (end := self._consume_token()).kind != MLIRTokenKind.GREATER:
            pass
        self.parse_punctuation(":")
        return self._text[start : end.span.start], self.parse_type()


@functools.lru_cache(maxsize=1 << 14)
def _location(file: builtin.StringAttr, line: int, column: int) -> builtin.FileLineColLoc:
    return builtin.FileLineColLoc(file, builtin.IntAttr(line), builtin.IntAttr(column))
