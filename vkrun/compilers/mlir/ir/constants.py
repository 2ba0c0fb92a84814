"""The attributes that hold the elements of a constant. Both are kept as they are written."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xdsl.ir import Attribute, BuiltinAttribute, Data
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from vkrun.compilers.mlir.ir.types import dtype_of, element_of, lanes_of, shape_of


class _Literal(Data[tuple[str, Attribute]], BuiltinAttribute):
    """An attribute of the form `name<...> : type`, as the text in its brackets and its type."""

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> tuple[str, Attribute]:
        raise NotImplementedError  # xDSL never calls it for a built-in attribute.

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data[0]}> : {self.data[1]}")

    def print_builtin(self, printer: Printer) -> None:
        printer.print_string(self.name)
        self.print_parameter(printer)


@irdl_attr_definition
class Dense(_Literal):
    """A `dense<...>`. xDSL's own misreads infinities and packed booleans."""

    name = "dense"

    def values(self) -> NDArray[Any]:
        """Return the elements, in the type that `dtype_of` gives. Indices have 64 bits."""
        literal, shaped = self.data
        lanes = lanes_of(shaped) if "complex" in str(shaped) else ()
        element, dimensions = element_of(shaped), shape_of(shaped) + lanes
        dtype = dtype_of(element)
        if literal.startswith('"'):
            flat = np.frombuffer(bytes.fromhex(literal[3:-1]), np.uint8)
            if element == "i1" and flat.size < math.prod(dimensions):
                flat = np.unpackbits(flat, bitorder="little")[: math.prod(dimensions)]
            flat = flat.view("i8" if element == "index" else dtype)
        else:
            words = literal.translate({ord(mark): " " for mark in "[](),"}).split()
            flat = np.array([_number(word, dtype) for word in words])
            flat = flat if element == "index" else flat.astype(dtype)
        is_splat = flat.size == math.prod(lanes)
        return np.broadcast_to(flat.reshape(lanes if is_splat else dimensions), dimensions)


@irdl_attr_definition
class Blob(_Literal):
    """A `dense_resource<...>`. It has only the name: `weights` keeps the data out of the IR."""

    name = "dense_resource"

    @property
    def key(self) -> str:
        return self.data[0]

    @property
    def nbytes(self) -> int:
        shaped = self.data[1]
        count = math.prod(shape_of(shaped) + lanes_of(shaped))
        return count * dtype_of(element_of(shaped)).itemsize


def _number(word: str, dtype: np.dtype[Any]) -> object:
    if word.startswith("0x"):
        return np.array(int(word, 16), f"u{dtype.itemsize}").view(dtype)[()].item()
    return int({"true": "1", "false": "0"}.get(word, word)) if dtype.kind == "i" else float(word)
