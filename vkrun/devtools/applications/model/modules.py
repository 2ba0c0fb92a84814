"""Reflecting an application's kernels, each of them once."""

import functools
from collections.abc import Mapping

from vkrun.base.collector import collector_paused
from vkrun.base.errors import Error
from vkrun.devtools.applications.model.kernels import AppKernel
from vkrun.devtools.applications.model.resources import UncapturableError
from vkrun.spirv.analysis.address_flow import AddressFlow, AddressOrigins
from vkrun.spirv.analysis.facts import Analysis
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.interface import Binding
from vkrun.spirv.kernel import KernelModule
from vkrun.spirv.parsing import parse
from vkrun.spirv.passes.array_sizes import with_array_sizes
from vkrun.spirv.passes.specialization import with_constant_bytes

_MAX_MODULES = 512


class ReflectedKernel:
    """A kernel's module with its constants filled in, and what a capture must know of it."""

    def __init__(self, kernel: AppKernel) -> None:
        analysis = Analysis(with_constant_bytes(parse(kernel.code), kernel.constants))
        self.module = KernelModule(analysis, kernel.entry)
        self.module.subgroup_size = kernel.subgroup_size or None
        self.module.host_features = kernel.host_features
        self._usage = analysis.usage(self.module.entry.function)
        self._sized: dict[tuple[object, ...], KernelModule] = {}

    @functools.cached_property
    def addresses(self) -> AddressOrigins:
        """The places that may hold an address which it follows."""
        return AddressFlow(self.module.analysis, self._usage).holders()

    def follows(self, pointer: Binding) -> bool:
        """Return whether it may follow one of the pointers among its push constants."""
        block = self.module.entry.push_constants
        offsets = [member.offset for member in block.members] if block else []
        if not self.addresses.are_all_pushed or pointer.binding not in offsets:
            return True
        return offsets.index(pointer.binding) in self.addresses.pushed

    @functools.cached_property
    def samples(self) -> bool:
        """Whether a sampler has any say in its results. A fetch of one texel uses none."""
        filtering = Op.ImageSampleExplicitLod, Op.ImageSampleImplicitLod, Op.ImageGather
        return any(each.opcode in filtering for each in self._usage.instructions())

    def with_sizes(self, sizes: Mapping[tuple[int, int], int]) -> KernelModule:
        """Return the module in which the arrays of descriptors at these places have sizes."""
        if (key := tuple(sizes.items())) not in self._sized:
            module = self.module
            sized = KernelModule(Analysis(with_array_sizes(module.analysis, sizes)), module.name)
            sized.subgroup_size, sized.host_features = module.subgroup_size, module.host_features
            self._sized[key] = sized
        return self._sized[key]


class ModuleCache:
    """The kernels that have been dispatched lately, on any device of any process."""

    def __init__(self) -> None:
        self._known: dict[object, ReflectedKernel | str] = {}  # A text says why there is none.

    def reflect(self, kernel: AppKernel) -> ReflectedKernel:
        key = kernel.digest, kernel.host_features
        self._known[key] = found = self._known.pop(key, None) or _reflect(kernel)
        if len(self._known) > _MAX_MODULES:
            del self._known[next(iter(self._known))]
        if isinstance(found, str):
            raise UncapturableError(found)
        return found


def _reflect(kernel: AppKernel) -> ReflectedKernel | str:
    if not kernel.code:
        return "it was made from a driver's binary, and not from SPIR-V"
    try:
        with collector_paused():
            return ReflectedKernel(kernel)
    except Error as error:
        return f"vkrun cannot read its module: {error}"
