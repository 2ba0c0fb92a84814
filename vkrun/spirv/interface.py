"""What reflection finds: the interface of a module, as plain immutable records."""

from typing import NamedTuple

from vkrun.base.errors import printable


class Scalar(NamedTuple):
    """A number or a boolean."""

    name: str  # "f32", "u8", "bool"...
    size: int
    pointee: int = 0  # For a device address, the id of the type that it points to.

    def __str__(self) -> str:
        return self.name


def scalar_bytes(name: str) -> int:
    """Return the size in a buffer of the scalar with this name."""
    return 4 if name == "bool" else int(name.lstrip("bfiu")) // 8


class Array(NamedTuple):
    """An array, a vector, or a matrix as an array of its columns."""

    element: "Type"
    length: int | None  # None when the size of the buffer decides it.
    stride: int
    size: int  # Up to the last byte of the last element.

    def __str__(self) -> str:
        gaps = f" (stride {self.stride})" if self.stride != self.element.size else ""
        return f"{'?' if self.length is None else self.length}x{self.element}{gaps}"


class Member(NamedTuple):
    """One member of a struct."""

    name: str | None
    offset: int
    type: "Type"


class Struct(NamedTuple):
    """A struct, or the block of a buffer."""

    name: str | None
    members: tuple[Member, ...]
    size: int

    @property
    def keys(self) -> list[str]:
        """What a user calls each member: its name, or else its position."""
        return [member.name or str(index) for index, member in enumerate(self.members)]

    def __str__(self) -> str:
        if len(self.members) == 1:
            return str(self.members[0].type)
        fields = zip(self.keys, self.members, strict=True)
        return f"{{{', '.join(f'{printable(key)}: {member.type}' for key, member in fields)}}}"


Type = Scalar | Array | Struct


def has_pointer(layout: Type) -> bool:
    if isinstance(layout, Struct):
        return any(has_pointer(member.type) for member in layout.members)
    return has_pointer(layout.element) if isinstance(layout, Array) else bool(layout.pointee)


NO_SET = -1  # The set of a pointer among the push constants, which is passed as a binding is.


class TexelFormat(NamedTuple):
    """How the texels of an image lie in memory."""

    element: str
    channels: int
    meaning: str  # "UNORM", "SFLOAT" and so on, or the whole name of a packed format.

    @property
    def vulkan_name(self) -> str:
        layout = "".join(f"{channel}{self.element[1:]}" for channel in "RGBA"[: self.channels])
        return self.meaning if "PACK" in self.meaning else f"{layout}_{self.meaning}"


class ImageType(NamedTuple):
    """An image or a texel buffer, as a kernel declares it."""

    dimension: str  # "1D", "2D", "3D", "cube" or "buffer". No array can stand for any other.
    arrayed: bool
    sampled: str  # The type of the numbers that the kernel sees.
    format: TexelFormat | None  # None leaves it to the argument.
    compares_depth: bool

    @property
    def axes(self) -> str:
        """A letter for each size of its array, apart from the channels."""
        own = {"1D": "W", "3D": "DHW", "cube": "LHW", "buffer": "N"}.get(self.dimension, "HW")
        return "L" * (self.arrayed and "L" not in own) + own

    def __str__(self) -> str:
        noun = "texel buffer" if self.dimension == "buffer" else f"{self.dimension} image"
        texels = self.format.vulkan_name if self.format else self.sampled
        return f"{noun}{' array' * self.arrayed} of {texels}"


class Binding(NamedTuple):
    """One set and binding number, and what the entry point does with it."""

    set: int
    binding: int
    names: tuple[str, ...]  # Those of the variable, its only member and its block, if any.
    kind: str  # "storage", "uniform", or another descriptor type.
    array_size: int | None  # 1 for a plain binding, and None for an array without a size.
    block: Struct | None
    scalars: frozenset[str]  # Every scalar type inside.
    read: bool
    written: bool
    measured: bool  # The kernel asks for the length of its last array.
    variables: tuple[int, ...]
    image: ImageType | None = None

    @property
    def name(self) -> str | None:
        return self.names[0] if self.names else None

    @property
    def element(self) -> str | None:
        return next(iter(self.scalars)) if len(self.scalars) == 1 else None

    @property
    def min_size(self) -> int:
        return self.block.size if self.block else 0

    def usable_size(self, size: int) -> int:
        """Return how many bytes a buffer counts as. Packed integers may stop inside a last word."""
        return size + -size % 4 if self.scalars <= {"i32", "u32"} else size

    @property
    def last_array(self) -> Array | None:
        last = self.block.members[-1].type if self.block and self.block.members else None
        return last if isinstance(last, Array) else None

    @property
    def stride(self) -> int:
        """The stride of the last array if the buffer's size decides its length, or else 0."""
        last = self.last_array
        return last.stride if last and last.length is None else 0

    @property
    def is_used(self) -> bool:
        return self.read or self.written or self.measured

    @property
    def access(self) -> str:
        return ("none", "read", "write", "read_write")[self.read + 2 * self.written]


class SpecConstant(NamedTuple):
    """A specialization constant, with its default."""

    id: int
    name: str | None
    type: Scalar
    value: bool | int | float


class CooperativeMatrix(NamedTuple):
    """result (m x n) = a (m x k) * b (k x n) + c."""

    m: int
    n: int
    k: int
    a: str
    b: str
    c: str
    result: str

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k} {self.a}*{self.b}+{self.c}->{self.result}"


class EntryPoint(NamedTuple):
    """One kernel of a module."""

    name: str
    function: int
    local_size: tuple[int, int, int]
    bindings: tuple[Binding, ...]
    push_constants: Struct | None
    workgroup_bytes: int
    reads_yz: bool
    features: frozenset[str]  # Vulkan features that it needs and that no capability implies.
    cooperative_matrices: tuple[CooperativeMatrix, ...]
    pointers: tuple[Binding, ...] = ()  # The device addresses among its push constants.

    @property
    def push_constant_bytes(self) -> int:
        return self.push_constants.size if self.push_constants else 0


class Reflection(NamedTuple):
    """The interface of a whole module."""

    version: tuple[int, int]
    capabilities: tuple[str, ...]
    extensions: tuple[str, ...]
    spec_constants: tuple[SpecConstant, ...]
    entry_points: tuple[EntryPoint, ...]
