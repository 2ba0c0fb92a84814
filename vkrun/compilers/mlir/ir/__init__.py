"""xDSL's IR as the compiler uses it. Every op is generic: MLIR has verified it already."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xdsl.dialects import builtin
from xdsl.ir import Attribute, Block, Operation, OpResult, Region, SSAValue
from xdsl.ir.affine import AffineDimExpr, AffineMap
from xdsl.irdl import irdl_attr_definition
from xdsl.rewriter import Rewriter
from xdsl.utils.exceptions import ParseError
from xdsl.utils.lexer import Input
from xdsl.utils.mlir_lexer import MLIRLexer, MLIRTokenKind

from vkrun.base.errors import InputError, printable
from vkrun.compilers.mlir.ir import affine_maps, syntax

DYNAMIC = builtin.DYNAMIC_INDEX
WIDE = "index64"  # The element of an index that a kernel computes in 64 bits. It is no MLIR type.
spelled, to_text = syntax.spelled, syntax.to_text


@irdl_attr_definition
class Dense(syntax.AsWritten):
    """A `dense<...>`. xDSL's own misreads infinities and packed booleans."""

    name = "dense"

    def values(self) -> NDArray[Any]:
        """Floats in their own type, and integers in the smallest signed type that holds them."""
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
class Blob(syntax.AsWritten):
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


def dtype_of(element: str) -> np.dtype[Any]:
    if element == "bf16":
        from ml_dtypes import bfloat16

        bfloat: np.dtype[Any] = np.dtype(bfloat16)
        return bfloat
    size = next(size for size in (1, 2, 4, 8) if 8 * size >= bits_of(element))
    dtype: np.dtype[Any] = np.dtype(f"{'f' if is_float(element) else 'i'}{size}")
    return dtype


def is_float(element: str) -> bool:
    return element[0] in "fb"


@functools.cache
def bits_of(element: str) -> int:
    return {"index": 32, WIDE: 64}.get(element) or int(element.lstrip("bfisu"))


class _Parser(syntax.RememberingParser):
    """It keeps constants as they are written, and has one spelling for strides."""

    def parse_affine_map(self) -> AffineMap:
        return affine_maps.SemiAffineParser(self._parser_state).parse_affine_map()

    def _parse_memref_attrs(self) -> Any:
        type_ = super()._parse_memref_attrs()
        is_ranked = isinstance(type_, builtin.MemRefType)
        return affine_maps.with_strided_layout(type_) if is_ranked else type_  # type: ignore[arg-type]

    def _parse_builtin_dense_attr(self) -> Any:
        return Dense(Dense.parse_parameter(self))

    def _parse_builtin_dense_resource_attr(self) -> Any:
        return Blob(Dense.parse_parameter(self))


def parse(text: str, file: str) -> Operation:
    try:
        return _Parser(text, file).parse_module()
    except ParseError as error:
        line = text[text.rfind("\n", 0, error.span.start) + 1 :].partition("\n")[0].strip()
        raise InputError(f"{file}: cannot read {printable(line[:200])}: {error.msg}") from None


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


@functools.lru_cache(maxsize=4096)
def attribute(text: str) -> Attribute:
    """An attribute or a type, from MLIR's spelling of it."""
    return _Parser(text).parse_attribute()


def create(
    name: str,
    operands: Sequence[SSAValue] = (),
    results: Iterable[str | Attribute] = (),
    attributes: Mapping[str, str | Attribute] | None = None,
    blocks: Sequence[Block] = (),
    location: builtin.LocationAttr | None = None,
) -> Operation:
    def parsed(value: str | Attribute) -> Attribute:
        return attribute(value) if isinstance(value, str) else value

    return syntax.CONTEXT.get_op(name).create(
        operands=operands,
        result_types=[parsed(each) for each in results],
        attributes={key: parsed(value) for key, value in (attributes or {}).items()},
        regions=[Region(block) for block in blocks],
        location=location,
    )


def insert_before(place: Any, *ops: Operation) -> None:
    for op in ops:
        op.location = place.location
        place.parent.insert_op_before(op, place)


def value_before(
    place: Operation,
    name: str,
    operands: Sequence[SSAValue],
    result: str | Attribute,
    attributes: Mapping[str, str | Attribute] | None = None,
) -> SSAValue:
    """The result of a new op, which is put in front of another."""
    insert_before(place, op := create(name, operands, [result], attributes))
    return op.results[0]


def index_before(place: Operation, number: int) -> SSAValue:
    return value_before(place, "arith.constant", (), "index", {"value": f"{number:d} : index"})


def arith_before(place: Operation, name: str, a: SSAValue, b: SSAValue | int) -> SSAValue:
    """Return the result of a new `arith` op on two indices, which is put in front of another."""
    other = index_before(place, b) if isinstance(b, int) else b
    return value_before(place, f"arith.{name}", [a, other], "index")


def detach(op: Any) -> None:
    op.detach()


def drop_results(op: Operation, replacements: Mapping[int, SSAValue]) -> None:
    """Rebuild an op without some of its results, whose users get other values."""
    types = [type_ for n, type_ in enumerate(op.result_types) if n not in replacements]
    new = create(
        name_of(op), op.operands, types, {**op.attributes, **op.properties}, (), op.location
    )
    for region in list(op.regions):
        new.add_region(op.detach_region(region))
    kept = iter(new.results)
    results = [replacements[n] if n in replacements else next(kept) for n in range(len(op.results))]
    Rewriter.replace_op(op, new, results)


def find(root: Operation | Block | Region, *names: str) -> list[Operation]:
    """The ops of these names, in the order of the text."""
    return [op for op in root.walk() if name_of(op) in names]


def free_values(op: Operation) -> Iterator[SSAValue]:
    """What the op and its regions use from outside it."""
    for inner in op.walk():
        for value in inner.operands:
            if not op.is_ancestor(value.owner) and "gpu.async.token" not in spelled(value.type):
                yield value


def name_of(op: Operation) -> str:
    name: Any = op.attributes.get("op_name__")  # xDSL's property for it is slow.
    return op.name if name is None else str(name.data)


def line_of(op: Operation) -> int:
    """The line of the op, or else of the nearest op around it."""
    if isinstance(op.location, builtin.FileLineColLoc):
        return op.location.line.data
    parent = op.parent_op()
    return line_of(parent) if parent else 0


def where(op: Operation) -> str:
    if isinstance(op.location, builtin.FileLineColLoc):
        return f"{op.location.filename.data}:{op.location.line.data}"
    parent = op.parent_op()
    return where(parent) if parent else "?"


def refusal(op: Operation, reason: str) -> InputError:
    return InputError(f"{where(op)}: cannot lower {printable(name_of(op))}: {reason}")


def get(op: Operation, key: str, default: object = None) -> Any:
    """A property or an attribute, as a plain Python value where it has one."""
    found = op.properties.get(key, op.attributes.get(key))
    return default if found is None else plain(found)


def plain(value: Any) -> Any:
    match value:
        case builtin.IntegerAttr() | builtin.FloatAttr():
            return value.value.data
        case builtin.StringAttr() | builtin.AffineMapAttr():
            return value.data
        case builtin.BytesAttr():  # xDSL's reading of a string with escaped bytes.
            return value.data.decode(errors="replace")
        case builtin.ArrayAttr():
            return [plain(item) for item in value.data]
        case builtin.DenseArrayBase():
            return list(value.get_values())
        case builtin.SymbolRefAttr():
            return [part.data for part in (value.root_reference, *value.nested_references)]
        case builtin.UnregisteredAttr():
            return value.value.data.strip()
        case builtin.UnitAttr():
            return True
    return value


def segments(op: Operation, values: Sequence[Any]) -> list[list[Any]]:
    """`values`, one for each operand, split into the op's groups of operands."""
    remaining = iter(values)
    return [[next(remaining) for _ in range(size)] for size in get(op, "operandSegmentSizes")]


def lookup(op: Operation, path: Sequence[str]) -> Operation:
    """The symbol that `op` refers to."""
    scope = op.parent_op()
    while scope is not None:
        found: Operation | None = scope
        for name in path:
            found = _symbol_in(found, name) if found and found.regions else None
        if found is not None:
            return found
        scope = scope.parent_op()
    raise refusal(op, f"@{printable(path[-1])} is not defined")


def _symbol_in(scope: Operation, name: str) -> Operation | None:
    """A model has a symbol for each weight, so the table is kept for as long as it is right."""
    if not name_of(scope).endswith(("module", "binary")):
        return None
    known: Operation | None = scope.__dict__.get("_symbols", {}).get(name)
    if known is None or known.parent_op() is not scope or get(known, "sym_name") != name:
        children = reversed(scope.regions[0].blocks[0].ops)
        table = scope.__dict__["_symbols"] = {get(each, "sym_name"): each for each in children}
        known = table.get(name)
    return known


def reached(root: Operation) -> Iterator[Operation]:
    """The op and those in it, and those in every function that they call."""
    seen, waiting = {root}, [root]
    while waiting:
        for op in waiting.pop().walk():
            yield op
            if name_of(op) == "func.call" and (callee := lookup(op, get(op, "callee"))) not in seen:
                seen.add(callee)
                waiting.append(callee)


def constant_of(value: SSAValue) -> Any:
    """None for a value that is no constant."""
    is_constant = isinstance(value, OpResult) and name_of(value.op).endswith(".constant")
    return get(value.owner, "value") if is_constant else None  # type: ignore[arg-type]


def children_of(op: Operation) -> list[Operation]:
    return list(body_of(op).ops)


def body_of(op: Operation, region: int = 0) -> Block:
    blocks = op.regions[region].blocks
    if len(blocks) != 1:
        raise refusal(op, "it needs a body of one block")
    return blocks[0]


def is_memref(value: SSAValue) -> bool:
    return isinstance(value.type, builtin.MemRefType)


def is_tensor(value: SSAValue) -> bool:
    return isinstance(value.type, builtin.TensorType)


def is_array(value: SSAValue) -> bool:
    return isinstance(value.type, builtin.MemRefType | builtin.TensorType)


def shape_of(type_: Attribute) -> tuple[int, ...]:
    """A complex number counts as a vector of two floats."""
    if isinstance(type_, builtin.ComplexType):
        return (2,)
    return type_.get_shape() if isinstance(type_, builtin.ShapedType) else ()


def lanes_of(type_: Attribute) -> tuple[int, ...]:
    """The shape of one element of a tensor or a memref, or else of the value itself."""
    is_array = isinstance(type_, builtin.MemRefType | builtin.TensorType)
    return shape_of(type_.element_type if is_array else type_)  # type: ignore[attr-defined]


def element_of(type_: Any) -> str:
    """The name of the scalar type inside any vectors and memrefs."""
    holders = builtin.VectorType, builtin.MemRefType, builtin.TensorType, builtin.ComplexType
    while isinstance(type_, holders):
        type_ = type_.element_type
    return spelled(type_)


def dimensions_of(affine_map: AffineMap) -> list[int | None]:
    """For each result, the dimension that it is; None for any other expression."""
    return [
        each.position if isinstance(each, AffineDimExpr) else None for each in affine_map.results
    ]
