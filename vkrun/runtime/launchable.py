"""What the front ends need to know of anything that can be launched."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from vkrun.base.errors import InputError, counted, printable, quoted
from vkrun.spirv.interface import Binding, Struct

if TYPE_CHECKING:
    from vkrun.runtime.device import Device

Grid = int | Sequence[int]
Push = Mapping[str, object] | bytes


class Parameter(NamedTuple):
    """One positional argument."""

    name: str | None
    element: str | None  # "f32", "i8", "bf16"...; None for a block of mixed types.
    shape: tuple[int | None, ...] | None  # None for a dynamic size, or for an unknown shape.
    written: bool
    read: bool
    binding: Binding | None = None  # Set when the argument is exactly one descriptor.


class Launchable(Protocol):
    """A SPIR-V kernel, or a function that launches some."""

    @property
    def name(self) -> str: ...

    @property
    def device(self) -> "Device": ...

    @property
    def parameters(self) -> Sequence[Parameter]: ...

    @property
    def push_constants(self) -> Struct | None: ...

    @property
    def local_size(self) -> tuple[int, int, int] | None:
        """The workgroup size; None when the file chooses its own grids and a call takes none."""

    @property
    def reads_yz(self) -> bool:
        """Whether the result can depend on the grid's y or z, so that no grid can be guessed."""

    def __call__(
        self,
        *arguments: object,
        grid: Grid | None = None,
        threads: Grid | None = None,
        push: Push | None = None,
    ) -> None: ...


def label(index: int, parameter: Parameter) -> str:
    """How messages name an argument."""
    details = [quoted(parameter.name)] if parameter.name else []
    if parameter.binding:
        details.append(f"set {parameter.binding.set} binding {parameter.binding.binding}")
    return f"argument {index} ({', '.join(details)})" if details else f"argument {index}"


def parameters_for(name: str, parameters: Sequence[Parameter], count: int) -> list[Parameter]:
    """One for each of `count` arguments. An array of buffers without a size takes the rest."""
    fitted = list(parameters)
    for index, parameter in enumerate(parameters):
        if parameter.binding and parameter.binding.array_size is None:
            fitted[index:index] = [parameter] * (count - len(parameters))
            break
    if len(fitted) != count:
        names = [printable(p.name or str(index)) for index, p in enumerate(parameters)]
        listed = f" ({', '.join(names)})" if any(p.name for p in parameters) else ""
        raise InputError(
            f"kernel {quoted(name)} takes {counted(len(parameters), 'argument')}{listed}, "
            f"but got {count}"
        )
    return fitted
