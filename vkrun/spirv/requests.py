"""The subgroup size and the reconvergence that a kernel from MLIR or HLSL needs of its pipeline.

Each is stored in the module as an OpSourceExtension, which drivers ignore and saving keeps. Vulkan
has no way for a module to require a size, and an older spirv-val rejects the reconvergence modes.
"""

from typing import NamedTuple

from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.module import Instruction, Module, encode_string, make

_SIZES = {f"vkrun_subgroups_of_{1 << power}": 1 << power for power in range(8)}
_RECONVERGENCE = "vkrun_reconvergence"


class Requests(NamedTuple):
    """The requests of one module."""

    subgroup_size: int | None = None
    reconverges: bool = False  # Whether lanes that part at a branch must meet again after it.

    def instructions(self) -> list[Instruction]:
        names = [name for name, size in _SIZES.items() if size == self.subgroup_size]
        names += [_RECONVERGENCE] * self.reconverges
        return [make(Op.SourceExtension, *encode_string(name)) for name in names]


def requests_of(module: Module) -> Requests:
    names = [each.extension for each in module.find(Op.SourceExtension)]
    return Requests(next(filter(None, map(_SIZES.get, names)), None), _RECONVERGENCE in names)
