"""The work that a contestant is given."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

CHAIN_LAUNCHES = 1000
KERNELS_IN_TURN = 100
ROW_GROUPS = 32768  # Every device takes this many workgroups along x.

Array = NDArray[np.float32]
# Takes a, b, c and the index of a kernel. It returns once c is up to date.
Launch = Callable[[Array, Array, Array, int], None]


class Job(NamedTuple):
    """`work` is "repeat", "fresh" (new arrays), "kernels" (in turn), "chain" or "replay"."""

    work: str
    floats: int
    folder: Path

    @property
    def is_chain(self) -> bool:
        return self.work in ("chain", "replay")

    @property
    def bytes(self) -> int:
        return self.floats * 4

    @property
    def grid(self) -> tuple[int, int, int]:
        width = min(self.floats // 256, ROW_GROUPS)
        return width, self.floats // 256 // width, 1

    @property
    def factors(self) -> range:
        """For each kernel, the f of its result: c = a + f * b."""
        if self.is_chain:
            return range(CHAIN_LAUNCHES, CHAIN_LAUNCHES + 1)
        return range(1, 1 + (KERNELS_IN_TURN if self.work == "kernels" else 1))

    def read_kernels(self) -> list[bytes]:
        names = ["accumulate"] if self.is_chain else [f"add{factor}" for factor in self.factors]
        return [(self.folder / f"{name}.spv").read_bytes() for name in names]
