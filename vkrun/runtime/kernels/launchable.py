"""What the front ends need to know of anything that can be launched."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from vkrun.runtime.arguments.parameters import Parameter
from vkrun.runtime.device.buffer import Buffer
from vkrun.runtime.device.plain_device import PlainDevice
from vkrun.spirv.interface import Struct

Grid = int | Sequence[int] | Buffer
Push = Mapping[str, object] | bytes


class Runnable(Protocol):
    """Anything that is called as a kernel is: one on a device, or the CPU reference."""

    name: str
    reads_yz: bool  # Whether the result can depend on the grid's y or z, so none can be guessed.

    @property
    def parameters(self) -> Sequence[Parameter]: ...

    @property
    def push_constants(self) -> Struct | None: ...

    @property
    def local_size(self) -> tuple[int, int, int] | None:
        """The workgroup size; None when the file chooses its own grids and a call takes none."""

    def __call__(
        self,
        *arguments: object,
        grid: Grid | None = None,
        threads: Grid | None = None,
        push: Push | None = None,
    ) -> Any: ...


class Launchable(Runnable, Protocol):
    """A `Runnable` on a device: a SPIR-V kernel, or an MLIR function that launches some."""

    device: PlainDevice
