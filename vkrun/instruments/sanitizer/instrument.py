"""The sanitizer as an instrument: it joins the checks into one rewrite of a kernel."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from vkrun.base.collector import collector_paused
from vkrun.base.integers import round_up
from vkrun.instruments.protocol import LogLayout
from vkrun.instruments.sanitizer.check import Check, CheckedDispatch
from vkrun.instruments.sanitizer.checked_code import CheckedCode
from vkrun.instruments.sanitizer.checks.addresses import AddressCheck
from vkrun.instruments.sanitizer.checks.barriers import BarrierCheck
from vkrun.instruments.sanitizer.checks.bounds import BoundsCheck
from vkrun.instruments.sanitizer.checks.local_variables import LocalCheck
from vkrun.instruments.sanitizer.checks.promises import AlignmentCheck, DescriptorIndexCheck
from vkrun.instruments.sanitizer.checks.races import RaceCheck
from vkrun.instruments.sanitizer.checks.texels import TexelCheck
from vkrun.instruments.sanitizer.checks.undefined import UndefinedCheck
from vkrun.instruments.sanitizer.layout import SanitizerLayout
from vkrun.instruments.sanitizer.shadow.memory import Aliasing, Shadows, aliasing_of, written_groups
from vkrun.instruments.settings import DispatchSettings
from vkrun.spirv.kernel import KernelModule
from vkrun.spirv.module import Module

MAX_LOG_BYTES = 1 << 30


class SanitizerOptions(NamedTuple):
    """What the sanitizer must know of the device, and which checks it runs beside the usual."""

    subgroup_size: int
    max_buffer_bytes: int = MAX_LOG_BYTES
    needs_fences: bool = True  # False if the device keeps atomics in order without them.
    may_add_iterations: bool = True  # False if the device ends loops after so many.
    extra_checks: Sequence[Callable[[CheckedCode], Check]] = ()


class _CheckedKernel(NamedTuple):
    """A kernel's module with the checks added, and the objects that have added them."""

    module: Module
    code: CheckedCode
    checks: list[Check]
    shadows: Shadows


class Sanitizer:
    """The `Instrument` that finds races, bad accesses, and undefined or uninitialised values.

    A kernel is rewritten once for each way in which its arguments alias. Sizes and grids reach the
    checks through the log.
    """

    def __init__(self, options: SanitizerOptions) -> None:
        self._options = options
        self._rewrites = weakref.WeakKeyDictionary[KernelModule, dict[Hashable, _CheckedKernel]]()

    def instrument(
        self, kernel: KernelModule, settings: DispatchSettings
    ) -> tuple[Module, LogLayout]:
        buffers = settings.address_space.buffers if kernel.uses_addresses else {}
        memory = [*settings.arguments, *(buffers[each] for each in sorted(buffers))]
        groups = written_groups(kernel, settings, memory)
        aliasing = aliasing_of(groups, len(settings.arguments), kernel.uses_addresses)
        search_steps = round_up(len(buffers).bit_length(), 4)
        rewrites = self._rewrites.setdefault(kernel, {})
        if (key := (len(settings.arguments), aliasing, search_steps)) not in rewrites:
            with collector_paused():
                rewrites[key] = self._rewrite(kernel, settings, aliasing, search_steps)
        module, code, checks, shadows = rewrites[key]
        max_words = min(self._options.max_buffer_bytes, MAX_LOG_BYTES) // 4
        dispatch = CheckedDispatch(kernel, code, settings, memory, max_words)
        return module, SanitizerLayout(dispatch, code, checks, shadows, groups)

    def _rewrite(
        self,
        kernel: KernelModule,
        settings: DispatchSettings,
        aliasing: Aliasing,
        search_steps: int,
    ) -> _CheckedKernel:
        options, bindings = self._options, kernel.entry.bindings
        counts = [sum(x.binding == each for x in settings.arguments) for each in bindings]
        code = CheckedCode(kernel, counts, needs_fences=options.needs_fences)
        shadows = Shadows(code, aliasing)
        subgroup_size = kernel.subgroup_size or options.subgroup_size
        # These three come first, since they say where an access goes and whether it is valid.
        checks = [BoundsCheck(code), TexelCheck(code), AddressCheck(code, search_steps)]
        races = RaceCheck(code, shadows, subgroup_size, options.may_add_iterations)
        checks += races, BarrierCheck(code), LocalCheck(code)
        undefined = UndefinedCheck(code)
        checks += AlignmentCheck(code), DescriptorIndexCheck(code), undefined
        checks += (make(code) for make in options.extra_checks)
        hooks = *checks[:3], undefined.tracker, *checks[3:]
        return _CheckedKernel(code.run(hooks), code, checks, shadows)
