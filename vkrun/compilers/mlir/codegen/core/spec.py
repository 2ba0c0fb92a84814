"""What is settled about a kernel before its first op is emitted."""

import math
from collections.abc import Sequence, Set
from typing import NamedTuple

from xdsl.ir import Operation

from vkrun.compilers.mlir.target import MOST_INVOCATIONS
from vkrun.executable.sizes import GRID, Size


class KernelSpec(NamedTuple):
    """The caller's description of a kernel: what it runs, and how it is launched."""

    name: str
    # The source ops that it runs: a `gpu.func`, a launch, linalg ops or serial code.
    ops: Sequence[Operation]
    local_size: Sequence[Size]
    grid: Sequence[Size] = GRID
    captured: Sequence[Operation] = ()  # The ops from outside that it computes again for itself.
    cluster: Sequence[Size] = 1, 1, 1
    dynamic_bytes: Size = 0  # The size of its dynamic workgroup memory.

    @property
    def has_static_size(self) -> bool:
        return all(isinstance(size, int) for size in self.local_size)

    @property
    def most_invocations(self) -> int:
        sizes = [size for size in self.local_size if isinstance(size, int)]
        return math.prod(sizes) if self.has_static_size else MOST_INVOCATIONS

    def is_whole_subgroups(self, lanes: int) -> bool:
        """Return whether each row of a workgroup is a whole number of subgroups of this size."""
        width = self.local_size[0]
        return isinstance(width, int) and width % lanes == 0


class BufferUses(NamedTuple):
    """The memory that must be declared as integer words. Each set has the keys of buffers."""

    viewed: Set[object] = frozenset()  # `memref.view` shows its bytes as other types.
    swapped: Set[object] = frozenset()  # An atomic updates it by compare-and-swap.


class SubgroupPlan(NamedTuple):
    """The subgroups that a kernel runs with. By default they are the device's own."""

    required_size: int | None = None  # The size that the driver must give, if not its usual one.
    emulated_size: int | None = None  # The size that the source sees, if subgroups are emulated.
    reconverges: bool = False  # Whether lanes that diverge at a branch must reconverge after it.
