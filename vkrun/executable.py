"""What a compiler gives the runtime: modules, a signature, temporaries and launch steps."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from vkrun.base import integers

# A constant, the name of a variable, or an integer operation followed by its operands.
Expression = int | str | list[Any]


class Argument(NamedTuple):
    """Argument `i` is buffer `i`, or the variable "i". Its dimension `d` is the variable "i.d"."""

    name: str
    element: str
    shape: list[int | None] | None  # None for a scalar.
    is_tensor: bool


class Allocate(NamedTuple):
    """Declares a temporary buffer, which starts as `contents` if those are given."""

    buffer: int
    nbytes: Expression
    contents: bytes | None


class Require(NamedTuple):
    """Fails the call unless two integers compare so. The message may name them as {0} and {1}."""

    comparison: str
    sides: list[Expression]
    message: str


class Dispatch(NamedTuple):
    """Launches one module on some buffers."""

    module: int
    buffers: list[int]
    push: list[list[Any]]  # The type and the expression of each push constant.
    grid: list[Expression] | None  # None leaves it to the caller.


class Loop(NamedTuple):
    """Repeats its steps. The bounds are the start, the end and the stride."""

    variable: str
    bounds: list[Expression]
    steps: list["HostStep"]


HostStep = Allocate | Require | Dispatch | Loop


class Executable(NamedTuple):
    """A compiled function or host program. It refers to no device, so it can be cached."""

    name: str
    arguments: list[Argument]
    modules: list[bytes]
    steps: list[HostStep]
    host: str | None = None  # A host program's own side, in the LLVM dialect.
    host_result: str = "void"


_RECORDS = {
    kind.__name__: kind for kind in (Argument, Allocate, Require, Dispatch, Loop, Executable)
}


def evaluate(expression: Expression, variables: Mapping[str, Any]) -> Any:
    if isinstance(expression, list):
        name, *operands = expression
        return integers.evaluate(name, [evaluate(each, variables) for each in operands], 64)
    return variables[expression] if isinstance(expression, str) else expression


def push_format(types: Iterable[str]) -> str:
    """The `struct` format of push constants of these types, each aligned to its size."""
    return "@" + "".join({"i32": "i", "i64": "q", "f32": "f", "f64": "d"}[each] for each in types)


def encode(executable: Executable) -> bytes:
    def plain(value: object) -> object:
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        if isinstance(value, tuple):
            return {type(value).__name__: [plain(field) for field in value]}
        return [plain(item) for item in value] if isinstance(value, list) else value

    return json.dumps(plain(executable)).encode()


def decode(data: bytes) -> Executable:
    def record(tagged: dict[str, Any]) -> object:
        [(tag, fields)] = tagged.items()
        return bytes.fromhex(fields) if tag == "bytes" else _RECORDS[tag](*fields)

    executable: Executable = json.loads(data, object_hook=record)
    return executable
