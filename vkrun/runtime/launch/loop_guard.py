"""Failing each launch whose loops the driver has silently cut short."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

from vkrun.backends import host
from vkrun.backends.protocol import Backend, Plan, Pointer, Work
from vkrun.base.errors import LoopLimitError, UnsupportedError
from vkrun.runtime.arguments.memref import Span
from vkrun.runtime.launch.program import Program
from vkrun.runtime.launch.sequence import KernelUse, LaunchSequence

LIMIT = 65_535
LOOP_BUDGET = 60_000  # For the long loops of vkrun's own kernels. Short ones take the rest.


class LoopGuard:
    """Gives each kernel that has a loop one more buffer, where it reports having been cut."""

    def __init__(self, driver: str, backend: Backend | None, most_buffers: int) -> None:
        self._driver, self._backend, self._most_buffers = driver, backend, most_buffers
        # For each kernel, its stand-in with one more binding, and the one that uses an address.
        self._guarded = weakref.WeakKeyDictionary[Program, dict[bool, Program | None]]()
        self._titles: dict[int, str] = {}  # By their numbers in the reports.
        self._numbers = itertools.count(1)
        self._span: Span | None = None
        self._words: Any = host.ffi.new("uint32_t[2]")
        self.pointer: Pointer = host.ffi.cast(host.CHAR_POINTER, self._words)

    def applied(self, sequence: LaunchSequence) -> LaunchSequence | None:
        """The same launches with the buffer added; None if none of them needs it."""
        uses = tuple(self._guard(use, len(sequence.spans)) for use in sequence.uses)
        if uses == sequence.uses:
            return None
        is_bound = any(len(sequence.spans) in use.arguments for use in uses)
        return LaunchSequence(uses, (*sequence.spans, *[self._buffer()] * is_bound), sequence.work)

    def forget(self, program: Program) -> list[Program]:
        """Return the programs that have been made to run in the place of this one."""
        return [*filter(None, self._guarded.pop(program, {}).values())]

    def report(self) -> None:
        """Raise if a launch that has ended since the last report was cut."""
        if number := self._words[0]:
            self._words[0] = 0
            raise LoopLimitError(
                f"{self._titles.get(number, 'a kernel')} has no right result on {self._driver}, "
                f"which stops an invocation's loops after {LIMIT:,} iterations in all: use another "
                "driver, or a current lavapipe (conda-forge has one as mesa-lavapipe; name its "
                "lvp_icd file in VK_ICD_FILENAMES)"
            )

    def _guard(self, use: KernelUse, position: int) -> KernelUse:
        program, by_address = use.program, self._is_full(use)
        made = self._guarded.setdefault(program, {})
        if by_address not in made:
            made[by_address] = self._with_sentinel(program, by_address)
        if (guarded := made[by_address]) is None:
            return use
        arguments = use.arguments if by_address else program.with_log(use.arguments, position)
        return KernelUse(guarded, arguments)

    def _is_full(self, use: KernelUse) -> bool:
        kinds = [each.binding.kind for each in use.parameters if each.binding]
        return kinds.count("storage") >= self._most_buffers

    def _with_sentinel(self, program: Program, by_address: bool) -> Program | None:
        from vkrun.instruments.loop_limit.sentinel import has_loops, with_sentinel

        if not has_loops(program.analysis, program.entry):
            return None
        address = None
        if by_address:
            if self._backend is None:
                raise UnsupportedError(
                    f"{program.title} leaves no buffer through which to watch its loops, which "
                    f"{self._driver} may stop early"
                )
            address = self._backend.address_of(self._buffer().storage)
        self._titles[number := next(self._numbers)] = program.title
        weakref.finalize(program, self._titles.pop, number).atexit = False
        return program.derived(with_sentinel(program.analysis, program.entry, number, address))

    def _buffer(self) -> Span:
        """It is device memory where there is such a thing, so that launches can be queued."""
        if self._span is None:
            from vkrun.instruments.loop_limit.sentinel import COUNT

            self._span = Span(None, host.address_of(self._words), 8)
            if self._backend:
                storage = self._backend.allocate(8, host_visible=True)
                self._span = Span(storage, 0, 8)
                self._words = host.ffi.cast("uint32_t *", storage.pointer)
            self._words[0:2] = [0, COUNT]
        return self._span


class GuardedPlan:
    """A `Plan` that passes the guard's buffer too, and looks at it after each run."""

    def __init__(self, plan: Plan, guard: LoopGuard) -> None:
        self._plan, self._guard = plan, guard
        self.footprint = plan.footprint

    def run(self, pointers: Sequence[Pointer], work: Work) -> None:
        self._plan.run([*pointers, self._guard.pointer], work)
        self._guard.report()

    def close(self) -> None:
        self._plan.close()

    def __getattr__(self, name: str) -> Any:
        """A backend records and times its plans through methods of its own."""
        return getattr(self._plan, name)
