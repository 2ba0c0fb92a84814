"""Printing IR in MLIR's generic form, with locations. xDSL's printer is too slow for a model."""

import re
from collections.abc import Iterator, Mapping

from xdsl.dialects import builtin
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

NAME_KEY = "op_name__"  # Where xDSL keeps the name of an op that it does not know.
_BARE_NAME = re.compile(r"[A-Za-z_][\w$.]*", re.ASCII)


def spelled(value: Attribute) -> str:
    """Return MLIR's text for a type or an attribute.

    It is cached on the object itself, since hashing an attribute takes as long as printing it.
    """
    known: dict[str, str] = value.__dict__
    if "_spelling" not in known:
        known["_spelling"] = str(value)
    return known["_spelling"]


def to_text(op: Operation) -> str:
    return "".join(_GenericPrinter().op(op, ""))


class _GenericPrinter:
    """Prints ops, and numbers values and blocks in the order in which they appear."""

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
        if attributes := {key: x for key, x in op.attributes.items() if key != NAME_KEY}:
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
