"""What a compiler gives the runtime: modules, a signature, temporaries and launch steps."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from vkrun.base import integers

# A constant, the name of a variable, or an integer operation followed by its operands.
# Operations are MLIR's, in 64 bits. "signed" and "unsigned" read some low bits of a value.
Expression = int | str | list[Any]


class Argument(NamedTuple):
    """Argument `i` is buffer `i`, or the variable "i". Its dimension `d` is the variable "i.d"."""

    name: str
    element: str
    shape: list[int | None] | None  # None for a scalar.
    is_tensor: bool


class Result(NamedTuple):
    """One result of a function, and the argument of a call that receives it."""

    argument: int
    updates: int | None  # The input that it is a new version of, such as a cache with one more row.
    # One for each `?` of a trailing argument. It is None if the host cannot work that size out.
    sizes: Sequence[Expression | None] = ()

    @property
    def is_in_place(self) -> bool:
        """Whether it is written to an input, which is then a destination or a memref."""
        return self.argument == self.updates


class Allocate(NamedTuple):
    """Declares a temporary buffer, which starts as `contents` if those are given.

    A string there is the name of a `dense_resource`, whose data stays in the source.
    """

    buffer: int
    nbytes: Expression
    contents: bytes | str | None


class Require(NamedTuple):
    """Fails the call unless two integers compare so. The message may name them as {0} and {1}."""

    comparison: str
    sides: list[Expression]
    message: str
    is_assumption: bool = False  # Whether the function, compiled without assumptions, will do.


class RequireInside(NamedTuple):
    """Fails the call unless an index stays inside a size, at every point of some loops.

    The index has the operations of `base.intervals`, and the loops as the variables "0", "1"...
    """

    position: Expression
    extents: list[Expression]
    size: Expression
    subject: str  # What has that size, for the message.


class Limit(NamedTuple):
    """Fails the call unless a dispatch's node stays in a range. The message may name it as {0}."""

    node: int
    least: int
    most: int
    message: str
    is_of_device: bool = False  # Whether another device might do, so the input is not at fault.
    is_assumption: bool = False  # Whether the function, compiled without assumptions, will do.


class Dispatch(NamedTuple):
    """Launches one module on some buffers."""

    module: int
    buffers: list[int]
    push: list[list[Any]]  # The type and the expression of each push constant.
    grid: list[Expression] | None  # None leaves it to the caller.
    # The bounds of the kernel's indices. Each node is "between" with two expressions, in which the
    # grid is "grid.0" and so on, or an operation of `base.intervals` on two earlier nodes.
    nodes: list[list[Any]]
    limits: list[Limit]
    spec: list[Expression]  # The module's specialization constants, from id 0 on.
    lines: Sequence[int] = ()  # Those of the ops that it runs.
    copies: Sequence[int] = ()  # The two arguments, if it only copies all of one to the other.


class Loop(NamedTuple):
    """Repeats its steps. The bounds are the start, the end and the stride."""

    variable: str
    bounds: list[Expression]
    steps: list["HostStep"]


HostStep = Allocate | Require | RequireInside | Dispatch | Loop


class Executable(NamedTuple):
    """A compiled function or host program. It refers to no device, so it can be cached."""

    name: str
    arguments: Sequence[Argument] = ()  # The inputs, and then those that only receive a result.
    results: Sequence[Result] = ()
    modules: Sequence[bytes] = ()
    steps: Sequence[HostStep] = ()
    warnings: Sequence[str] = ()
    notes: Sequence[str] = ()  # The choices that the compiler has made, for `--verbose`.
    fused_apart: Sequence[list[int]] = ()  # Pairs of arguments that must not overlap in a fusion.
    subgroup_size: int | None = None  # The size that its kernels emulate or require, if any.
    is_spirv: bool = False  # Whether the source was SPIR-V already: one module, and no signature.
    host: str | None = None  # A host program's own side, in the LLVM dialect.
    host_result: str = "void"
    # For each module, its schedule in words, and how many it could have. Only linalg has any.
    schedules: Sequence[list[Any]] = ()


class HostCall(NamedTuple):
    """One op that a host program gives to the device. The program holds it, encoded."""

    executable: Executable
    fallback: str | None  # If the host can run the op too, how a warning names it.
    waits: bool
    subgroup_size: int | None  # The size that the user has asked for.


class ReferenceProgram(NamedTuple):
    """A function or a kernel as a program for the CPU. It takes its arguments in an arena."""

    name: str
    arguments: list[Argument]
    code: bytes
    results: list[Result]  # Only running the program tells their sizes.
    written: list[int]  # The arguments that it may change.
    ranks: list[int]  # For each argument, how many dimensions its type has.
    lanes: list[int]  # For each argument, the length of its vectors, or 1 if it has none.
    local_size: list[int] | None  # None unless the caller gives a grid.
    reads_yz: bool
    uses_subgroups: bool
    subgroup_size: int | None  # The size that the source asks for.


_RECORDS = {
    kind.__name__: kind
    for kind in (
        Argument,
        Result,
        Allocate,
        Require,
        RequireInside,
        Limit,
        Dispatch,
        Loop,
        Executable,
        HostCall,
        ReferenceProgram,
    )
}


def steps_in(steps: Sequence[HostStep]) -> Iterator[HostStep]:
    """With those in loops, once each."""
    for step in steps:
        yield from steps_in(step.steps) if isinstance(step, Loop) else [step]


def evaluate(expression: Expression, variables: Mapping[str, Any]) -> Any:
    if isinstance(expression, list):
        name, *operands = expression
        if name == "arith.select":  # The other side may divide by zero.
            condition, if_true, if_false = operands
            return evaluate(if_true if evaluate(condition, variables) else if_false, variables)
        values = [evaluate(each, variables) for each in operands]
        if name in ("signed", "unsigned"):
            value, bits = values
            return value % (1 << bits) - (value >> bits - 1 & (name == "signed")) * (1 << bits)
        return integers.evaluate(name, values, 64)
    return variables[expression] if isinstance(expression, str) else expression


def push_format(types: Iterable[str]) -> str:
    """The `struct` format of push constants of these types, each aligned to its size."""
    return "@" + "".join({"i32": "i", "i64": "q", "f32": "f", "f64": "d"}[each] for each in types)


def encode(result: object) -> bytes:
    def plain(value: object) -> object:
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        if not isinstance(value, (tuple, list)):
            return value
        items, kind = [plain(item) for item in value], type(value).__name__
        return {kind: items} if kind in _RECORDS else items

    return json.dumps(plain(result)).encode()


def decode(data: bytes) -> Any:
    def record(tagged: dict[str, Any]) -> object:
        [(tag, fields)] = tagged.items()
        return bytes.fromhex(fields) if tag == "bytes" else _RECORDS[tag](*fields)

    return json.loads(data, object_hook=record)
