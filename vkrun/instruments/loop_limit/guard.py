"""The instrument that fails each launch whose loops the driver has cut short."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence

from vkrun.base.errors import LoopLimitError, UnsupportedError
from vkrun.instruments.loop_limit import ABANDONED, COUNT, COUNT_WORD, KERNEL_WORD, LIMIT, LOG_WORDS
from vkrun.instruments.protocol import NOTHING_TO_REPORT, LogLayout, Report
from vkrun.instruments.settings import DispatchSettings
from vkrun.spirv.generated_grammar import Op
from vkrun.spirv.kernel import KernelModule
from vkrun.spirv.module import Module


class LoopGuard:
    """An `Instrument` for kernels with loops, and the `LogLayout` of the one log that they share.

    A kernel that was cut leaves its number there. So launches can still be queued.
    """

    nbytes, runs, passes, is_shared = 4 * LOG_WORDS, 1, 1, True

    def __init__(
        self,
        driver: str,
        max_buffers: int,
        address_of: Callable[[LogLayout], int | None],
        has_limit: bool = True,
    ) -> None:
        """Take a function that gives a log's address, for kernels that bind `max_buffers`.

        Without `has_limit`, it watches only the kernels whose subgroups may be abandoned.
        """
        self._has_limit = has_limit
        self._driver, self._max_buffers, self._address_of = driver, max_buffers, address_of
        # The rewrites of each kernel, by whether they reach the log through its address.
        self._modules = weakref.WeakKeyDictionary[KernelModule, dict[bool, Module | None]]()
        self._titles: dict[int, str] = {}  # By the kernels' numbers.
        self._numbers = itertools.count(1)

    def instrument(
        self, kernel: KernelModule, settings: DispatchSettings
    ) -> tuple[Module, LogLayout] | None:
        kinds = [each.binding.kind for each in settings.arguments if each.binding]
        by_address = kinds.count("storage") >= self._max_buffers
        modules = self._modules.setdefault(kernel, {})
        if by_address not in modules:
            is_watched = self._watches(kernel)
            modules[by_address] = self._rewrite(kernel, by_address) if is_watched else None
        return (module, self) if (module := modules[by_address]) else None

    def _watches(self, kernel: KernelModule) -> bool:
        if not _has(kernel, Op.LoopMerge):
            return False
        if self._has_limit:
            return True
        if not _has(kernel, Op.ControlBarrier):
            return False
        from vkrun.instruments.loop_limit.sentinel import needs_counting

        return needs_counting(kernel)

    def _rewrite(self, kernel: KernelModule, by_address: bool) -> Module:
        from vkrun.instruments.loop_limit.sentinel import with_sentinel

        address = self._address_of(self) if by_address else None
        if by_address and address is None:
            raise UnsupportedError(
                f"{kernel.title} leaves no buffer through which to watch its loops, which "
                f"{self._driver} may stop early"
            )
        self._titles[number := next(self._numbers)] = kernel.title
        weakref.finalize(kernel, self._titles.pop, number).atexit = False
        return with_sentinel(kernel, number, address)

    def prepare(self, words: memoryview, run: int) -> None:
        words[KERNEL_WORD], words[COUNT_WORD] = 0, COUNT

    def decode(self, words: memoryview) -> Report:
        if not (number := words[KERNEL_WORD]):
            return NOTHING_TO_REPORT
        fault = (
            "ends a loop early if it holds a barrier and its length differs between subgroups: "
            "give the loop one length for the whole workgroup, or use another driver"
            if number & ABANDONED
            else f"stops an invocation's loops after {LIMIT:,} iterations in all: use another "
            "driver, or a current lavapipe (conda-forge has one as mesa-lavapipe; name its "
            "lvp_icd file in VK_ICD_FILENAMES)"
        )
        title = self._titles.get(number & ~ABANDONED, "a kernel")
        error = LoopLimitError(f"{title} has no right result on {self._driver}, which {fault}")
        return Report(error=error)


@contextlib.contextmanager
def undone_if_cut(memories: Sequence[memoryview]) -> Iterator[None]:
    """Restore these memories if the block fails for a cut loop, so that it can run elsewhere."""
    before = [bytes(each) for each in memories]
    try:
        yield
    except LoopLimitError:
        for each, old in zip(memories, before, strict=True):
            each[:] = old
        raise


def _has(kernel: KernelModule, opcode: int) -> bool:
    reached = kernel.analysis.usage(kernel.entry.function).instructions()
    return any(instruction.opcode == opcode for instruction in reached)
