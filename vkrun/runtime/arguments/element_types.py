"""Checking an argument's element type against the types that the kernel declares."""

from typing import NamedTuple

from vkrun.base.errors import InputError
from vkrun.runtime.arguments.memref import elements_of, is_record
from vkrun.runtime.arguments.parameters import Parameter
from vkrun.runtime.arguments.records import is_structured
from vkrun.spirv.interface import scalar_bytes

_WORDS = frozenset(["i32", "u32"])


class DeclaredTypes(NamedTuple):
    """The types of the scalars that a kernel declares for one argument."""

    scalars: frozenset[str]
    # Whether they are the members of one layout. Otherwise each is a view of the whole memory.
    are_members: bool = False
    # Whether narrow integers may lie side by side in 32-bit words, as MLIR packs them.
    may_be_packed: bool = False

    @classmethod
    def of(cls, parameter: Parameter, from_mlir: bool) -> "DeclaredTypes":
        if parameter.binding is None:
            return cls(frozenset([parameter.element or "u8"]))
        if not parameter.is_used:
            return cls(frozenset())  # What the kernel never touches cannot be misread.
        return cls(parameter.binding.scalars, is_structured(parameter), from_mlir)

    @property
    def are_mixed(self) -> bool:
        """Whether the members differ in type. Signs do not count, since MLIR has none."""
        return self.are_members and len(set(map(_signless, self.scalars))) > 1

    def accepts(self, element: str) -> bool:
        """Return whether the kernel reads a plain array of this type as the same numbers."""
        if self.are_mixed:
            return element == "u8"  # No array of numbers fits, so this can only be its bytes.
        element = "u8" if element == "bool" else element
        if not self.scalars or _signless(element) in map(_signless, self.scalars):
            return True
        if element == "bf16":  # Most languages lack this type, so their kernels unpack its bits.
            return bool(
                self.scalars & {"u16", "i16", "u32", *(_WORDS if self.may_be_packed else ())}
            )
        is_narrow_integer = element[0] in "iu" and scalar_bytes(element) < 4
        return self.may_be_packed and is_narrow_integer and bool(self.scalars & _WORDS)

    def check(self, form: str, what: str, declaration: str) -> None:
        """Refuse memory whose format, as the buffer protocol spells it, would be misread."""
        elements = elements_of(form, what)
        if self.are_members and is_record(form):
            return  # `records` compares each field with the member at its offset.
        for element in elements:
            if not self.accepts(element):
                way = (
                    "pass a dict or records with those members" if self.are_mixed else "convert it"
                )
                raise InputError(
                    f"{what} holds {'only ' * self.are_mixed}{element}; {declaration}: {way}, or "
                    'pass memoryview(array).cast("B") if its bytes are meant'
                )


def _signless(name: str) -> str:
    return "i32" if name == "bool" else name.replace("u", "i")
