"""What the compiler produces and the cache keeps: SPIR-V modules, and the steps to launch them."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from vkrun.base import integers

# A constant, the name of a variable, or an integer operation followed by its operands.
Expression = int | str | list[Any]


# The capabilities that change what the compiler emits.
CAPABILITIES = (
    *("Int8", "Int16", "Int64", "Float16", "Float64"),
    *("StorageBuffer8BitAccess", "StorageBuffer16BitAccess", "Int64Atomics", "AtomicFloat32AddEXT"),
    *("GroupNonUniform", "GroupNonUniformArithmetic", "GroupNonUniformShuffle"),
    *("CooperativeMatrixKHR", "VulkanMemoryModel"),
)


class Target(NamedTuple):
    """All that the compiler knows of a device."""

    capabilities: tuple[str, ...]
    subgroup_size: int
    cooperative_matrices: tuple[tuple[object, ...], ...] | None  # None allows any.


class Argument(NamedTuple):
    """Argument `i` is buffer `i`, or the variable "i". Its dimension `d` is the variable "i.d"."""

    name: str
    element: str
    shape: list[int | None] | None  # None for a scalar.
    is_tensor: bool


class Allocate(NamedTuple):
    buffer: int
    nbytes: Expression
    contents: bytes | None


class Require(NamedTuple):
    """A relation between two integers. The message may refer to them as {0} and {1}."""

    comparison: str
    sides: list[Expression]
    message: str


class Dispatch(NamedTuple):
    module: int
    buffers: list[int]
    push: list[list[Any]]  # The type and the expression of each push constant.
    grid: list[Expression] | None  # None leaves it to the caller.


class Loop(NamedTuple):
    variable: str
    bounds: list[Expression]
    steps: list["Step"]


Step = Allocate | Require | Dispatch | Loop


class Program(NamedTuple):
    name: str
    arguments: list[Argument]
    modules: list[bytes]
    steps: list[Step]
    host: str | None = None  # A host program's own side, in the LLVM dialect.
    host_result: str = "void"


_RECORDS = {kind.__name__: kind for kind in (Argument, Allocate, Require, Dispatch, Loop, Program)}


def evaluate(expression: Expression, variables: Mapping[str, Any]) -> Any:
    if isinstance(expression, list):
        name, *operands = expression
        return integers.evaluate(name, [evaluate(each, variables) for each in operands], 64)
    return variables[expression] if isinstance(expression, str) else expression


def push_format(types: Iterable[str]) -> str:
    """The `struct` format of push constants of these types, each aligned to its size."""
    return "@" + "".join({"i32": "i", "i64": "q", "f32": "f", "f64": "d"}[each] for each in types)


def encode(program: Program) -> bytes:
    def plain(value: object) -> object:
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        if isinstance(value, tuple):
            return {type(value).__name__: [plain(field) for field in value]}
        return [plain(item) for item in value] if isinstance(value, list) else value

    return json.dumps(plain(program)).encode()


def decode(data: bytes) -> Program:
    def record(tagged: dict[str, Any]) -> object:
        [(tag, fields)] = tagged.items()
        return bytes.fromhex(fields) if tag == "bytes" else _RECORDS[tag](*fields)

    program: Program = json.loads(data, object_hook=record)
    return program
