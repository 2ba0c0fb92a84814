"""Functions for the CPU, and putting calls to them in the place of ops."""

import io
import itertools
import re
from collections.abc import Callable, Sequence

from xdsl.dialects import builtin
from xdsl.ir import Attribute, Operation
from xdsl.printer import Printer
from xdsl.rewriter import Rewriter

from vkrun.compilers.mlir import ir
from vkrun.compilers.mlir.ir.writer import FunctionWriter, Term

DEFINITION_PREFIX = "vkrun_definition"


class _HostPrinter(Printer):
    """Prints types as the CPU has them: one kind of memory, and matrices as plain vectors."""

    def print_attribute(self, attribute: Attribute) -> None:
        if isinstance(attribute, builtin.MemRefType):
            attribute = builtin.MemRefType(
                attribute.element_type, attribute.shape, attribute.layout
            )
        elif (
            isinstance(attribute, builtin.UnregisteredAttr)
            and attribute.attr_name.data == "gpu.mma_matrix"
        ):
            shape, _ = attribute.value.data.split(",")
            attribute = ir.attribute(f"vector<{re.sub('[su]i', 'i', shape)}>")
        super().print_attribute(attribute)


def spelled(item: Attribute | Operation) -> str:
    stream = io.StringIO()
    printer = _HostPrinter(stream, print_generic_format=True, print_debuginfo=True)
    printer.print_op(item) if isinstance(item, Operation) else printer.print_attribute(item)
    return stream.getvalue()


# A definition takes a writer, the op and its operands, and gives the op's results.
Definition = Callable[..., Term | Sequence[Term] | None]


class Definitions:
    """The functions that have been written for one module."""

    def __init__(self) -> None:
        self._texts: list[str] = []
        self._numbers = itertools.count()

    def take(self) -> list[str]:
        """Return the definitions that have been written since the last call."""
        texts, self._texts = self._texts, []
        return texts

    def replace(self, op: Operation, definition: Definition) -> None:
        writer = FunctionWriter(op, [spelled(type_) for type_ in op.operand_types])
        given = definition(writer, op, *writer.arguments)
        name = f"{DEFINITION_PREFIX}{next(self._numbers)}"
        self._texts.append(writer.text(name, [given] if isinstance(given, Term) else given or ()))
        call = ir.create("func.call", op.operands, op.result_types, {"callee": f"@{name}"})
        call.location = op.location
        Rewriter.replace_op(op, call)
