"""A compiled function: its signature, its kernels, its globals and the steps of a call."""

import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from vkrun.executable.sizes import Size, SizeScope, Variable, argument, dimension
from vkrun.executable.steps import HostStep
from vkrun.spirv.generated_grammar import Capability, Op
from vkrun.spirv.module import names_of

_HEADER_BYTES = 20
# MLIR's name for each, with that of its NumPy type in ml_dtypes.
EIGHT_BIT_FLOATS = {
    f"f8{kind}": f"float8_{kind.lower()}"
    for kind in ("E5M2", "E4M3FN", "E5M2FNUZ", "E4M3FNUZ", "E4M3B11FNUZ")
}


class Argument(NamedTuple):
    """One argument of a call. Steps know it by its position, as a buffer or as a variable."""

    name: str
    element: str  # MLIR's name for its scalars, such as "f32".
    shape: Sequence[int | None] | None  # A dynamic size is None, and so is a scalar's shape.
    is_tensor: bool
    encoding: str = ""  # The type whose bits its integers hold, if any, such as "ui8" or "f8E5M2".
    is_complex: bool = False  # Whether its last axis is a real and an imaginary part.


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

    def evaluate_sizes(self, scope: SizeScope) -> list[int] | None:
        """Return its dynamic sizes in one call, or None if only running the call tells them."""
        try:
            found = [scope.evaluate(each) for each in self.sizes if each is not None]
        except (KeyError, ZeroDivisionError):
            return None
        return found if len(found) == len(self.sizes) else None


class Signature(NamedTuple):
    """What a function takes and gives."""

    arguments: Sequence[Argument] = ()  # The inputs, and then those that only receive a result.
    results: Sequence[Result] = ()

    @property
    def input_count(self) -> int:
        """How many arguments a call has if it leaves the results out."""
        return len(self.arguments) - sum(not each.is_in_place for each in self.results)

    def variables_of(self, number: int) -> list[Variable]:
        """Return the variables that an argument sets: a scalar's value, or an array's sizes."""
        if (shape := self.arguments[number].shape) is None:
            return [argument(number)]
        return [dimension(number, axis) for axis in range(len(shape))]


class Resource(NamedTuple):
    """Contents that are kept beside the executable, as a `dense_resource` is in its source."""

    name: str


class GlobalPart(NamedTuple):
    """A range of a global's bytes that is one buffer. Each part starts where the last one ends."""

    buffer: int
    nbytes: int


class Transposition(NamedTuple):
    """The shape of an array, and the order in which a copy has its axes."""

    shape: Sequence[int]
    order: Sequence[int]


class Global(NamedTuple):
    """Memory that lasts as long as the loaded function, such as a weight."""

    parts: Sequence[GlobalPart]  # Several, if it is larger than a buffer may be.
    contents: bytes | Resource | None  # With None, it starts as zeros, and load steps may write it.
    is_mutable: bool = False  # Whether calls may write it.
    name: str = ""  # By this, the functions of one file share a mutable one.
    transposes: Transposition | None = None  # How the buffer's layout differs from the contents'.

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
    # The steps of a call in which such a pair overlaps, or which breaks an assumption of `steps`.
    # They share the modules and the globals. None if no call needs them.
    fallback_steps: Sequence[HostStep] | None = None
    features: Sequence[str] = ()  # The SPIR-V capabilities that its modules need.
    subgroup_size: int | None = None  # The size that its kernels emulate or require, if any.
    warnings: Sequence[str] = ()
    notes: Sequence[str] = ()  # The choices that the compiler has made, for `--verbose`.
    schedules: Sequence[str] = ()  # That of each module, in words. Only linalg ops have any.
    # The tuning key of each linalg region, and how many candidates it has. The key of a region that
    # a candidate has made is that of the original, a slash, and its own fingerprint.
    candidate_counts: Sequence[tuple[str, int]] = ()


def features_of(modules: Iterable[bytes]) -> list[str]:
    """Return the optional capabilities of some modules, which their first instructions declare."""
    names, found = names_of(Capability), set()
    for code in modules:
        for offset in range(_HEADER_BYTES, len(code), 8):
            opcode, _, number = struct.unpack_from("<HHI", code, offset)
            if opcode != Op.Capability:
                break
            found.add(names.get(number, f"#{number}"))
    return sorted(found - {"Shader", "Matrix"})
