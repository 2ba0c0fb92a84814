"""What the host does in a call: allocate, check sizes, loop, and launch kernels.

Steps name buffers by number. Argument `i` is buffer `i`; any other belongs to a global or is
declared by an `Allocate`.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from vkrun.executable.sizes import Size, Variable


class Allocate(NamedTuple):
    """Declares a temporary buffer, whose contents are undefined."""

    buffer: int
    nbytes: Size


class Read(NamedTuple):
    """Gives a variable the i64 that a dispatch has stored in a temporary. It stands in no loop."""

    variable: Variable
    buffer: int


class Require(NamedTuple):
    """Fails the call unless two sizes compare so. The message may name them as {0} and {1}."""

    comparison: str  # An operator of `sizes`, such as "cmpi.sle".
    left: Size
    right: Size
    message: str
    is_assumption: bool = False  # If so, the call does not fail, but runs the fallback steps.


class Fail(NamedTuple):
    """Fails the call. It takes the place of fallback steps that could not be compiled."""

    message: str
    is_of_device: bool = False  # Whether another device might do, so the input is not at fault.


class RequireInside(NamedTuple):
    """Fails the call unless an index stays inside a size, at every point of some loops."""

    position: Size  # An affine expression, in which loop `n` is `sizes.loop_index(n)`.
    extents: Sequence[Size]
    size: Size
    subject: str  # What has that size, for the message.


class Between(NamedTuple):
    """The interval between two sizes, which may depend on `sizes.GRID`. It includes both."""

    low: Size
    high: Size


class Combine(NamedTuple):
    """The interval that an operation of `base.intervals` gives on two earlier bounds."""

    operation: str
    left: int
    right: int


Bound = Between | Combine


class Limit(NamedTuple):
    """Fails the call unless a dispatch's bound is in a range. The message may name it as {0}."""

    bound: int
    least: int
    most: int
    message: str
    is_of_device: bool = False  # Whether another device might do, so the input is not at fault.
    is_assumption: bool = False  # If so, the call does not fail, but runs the fallback steps.


class PushConstant(NamedTuple):
    """A scalar that the host passes to a kernel. A float is always a bare argument."""

    type: str  # "i32", "i64", "f32" or "f64".
    value: Size


class Dispatch(NamedTuple):
    """Launches one module on some buffers."""

    module: int
    buffers: Sequence[int]  # One for each binding.
    grid: Sequence[Size] | None  # None leaves it to the caller.
    push: Sequence[PushConstant] = ()
    spec: Sequence[Size] = ()  # The module's specialization constants, from id 0 on.
    bounds: Sequence[Bound] = ()  # The values that the kernel's indices can take.
    limits: Sequence[Limit] = ()
    lines: Sequence[int] = ()  # The source lines of the ops that it runs.
    title: str = ""  # Those ops and their shapes, for reports.
    copies: Sequence[int] = ()  # The two arguments, if it only copies all of one to the other.
    tuning_key: str = ""  # That of the linalg region that it comes from, if any.


class If(NamedTuple):
    """Runs one list of steps unless a condition is zero, and else the other."""

    condition: Size
    then: Sequence["HostStep"]
    otherwise: Sequence["HostStep"] = ()


class Loop(NamedTuple):
    """Repeats its steps for each value of a variable in `range(start, stop, stride)`."""

    variable: Variable
    start: Size
    stop: Size
    stride: Size
    steps: Sequence["HostStep"]


HostStep = Allocate | Read | Require | Fail | RequireInside | Dispatch | If | Loop


def steps_in(steps: Iterable[HostStep]) -> Iterator[HostStep]:
    """Yield each step once, with the steps inside a loop or a branch in its place."""
    for step in steps:
        if isinstance(step, Loop):
            yield from steps_in(step.steps)
        elif isinstance(step, If):
            yield from steps_in([*step.then, *step.otherwise])
        else:
            yield step


def dispatches_in(steps: Iterable[HostStep]) -> list[Dispatch]:
    """Return each dispatch once, with those inside loops and branches."""
    return [step for step in steps_in(steps) if isinstance(step, Dispatch)]


def push_format(types: Iterable[str]) -> str:
    """Return the `struct` format of push constants of these types, each aligned to its size."""
    return "@" + "".join({"i32": "i", "i64": "q", "f32": "f", "f64": "d"}[each] for each in types)
