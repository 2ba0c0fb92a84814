"""A compiled function: its signature, its kernels, its globals and the steps of a call."""

from collections.abc import Sequence
from typing import NamedTuple

from vkrun.executable.sizes import Size
from vkrun.executable.steps import HostStep


class Argument(NamedTuple):
    """One argument of a call. Steps know it by its position, as a buffer or as a variable."""

    name: str
    element: str  # MLIR's name for its scalars, such as "f32".
    shape: Sequence[int | None] | None  # A dynamic size is None, and so is a scalar's shape.
    is_tensor: bool


class Result(NamedTuple):
    """One result of a function, and the argument of a call that receives it."""

    argument: int
    updates: int | None  # The input that it is a new version of, such as a cache with one more row.
    # One for each `?` of a trailing argument. It is None if the host cannot work that size out.
    sizes: Sequence[Size | None] = ()

    @property
    def is_in_place(self) -> bool:
        """Whether it is written to an input, which is then a destination or a memref."""
        return self.argument == self.updates


class Signature(NamedTuple):
    """What a function takes and gives."""

    arguments: Sequence[Argument] = ()  # The inputs, and then those that only receive a result.
    results: Sequence[Result] = ()

    @property
    def input_count(self) -> int:
        """How many arguments a call has if it leaves the results out."""
        return len(self.arguments) - sum(not each.is_in_place for each in self.results)


class Resource(NamedTuple):
    """Contents that are kept beside the executable, as a `dense_resource` is in its source."""

    name: str


class Part(NamedTuple):
    """A range of a global's bytes that is one buffer. Each part starts where the last one ends."""

    buffer: int
    nbytes: int


class Global(NamedTuple):
    """Memory that lasts as long as the loaded function, such as a weight."""

    parts: Sequence[Part]  # Several, if it is larger than a buffer may be.
    contents: bytes | Resource | None  # With None, it starts as zeros, and load steps may write it.
    is_mutable: bool = False  # Whether calls may write it.

    @property
    def nbytes(self) -> int:
        """The size of all its parts."""
        return sum(part.nbytes for part in self.parts)


class Executable(NamedTuple):
    """A compiled function. It refers to no device and no compiler, so it can be stored."""

    name: str
    signature: Signature = Signature()
    modules: Sequence[bytes] = ()  # SPIR-V, with one kernel in each.
    steps: Sequence[HostStep] = ()
    globals: Sequence[Global] = ()
    load_steps: Sequence[HostStep] = ()  # They run once, before any call, and see no argument.
    no_alias_pairs: Sequence[tuple[int, int]] = ()  # Memrefs that `steps` take not to overlap.
    subgroup_size: int | None = None  # The size that its kernels emulate or require, if any.
    warnings: Sequence[str] = ()
    notes: Sequence[str] = ()  # The choices that the compiler has made, for `--verbose`.
    # For each module, its schedule in words, and how many it could have. Only linalg has any.
    schedules: Sequence[tuple[str, int]] = ()
