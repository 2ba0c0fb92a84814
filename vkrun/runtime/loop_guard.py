"""Warning of each kernel whose loops the driver has silently cut short."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

from vkrun.backends import host
from vkrun.backends.protocol import Backend, Plan, Pointer, Work
from vkrun.base.errors import KernelWarning
from vkrun.runtime.memref import Span
from vkrun.runtime.program import Program
from vkrun.runtime.sequence import KernelUse, LaunchSequence

LIMIT = 65_535


class LoopGuard:
    """Gives each kernel that has a loop one more buffer, where it reports having been cut."""

    def __init__(self, driver: str, backend: Backend | None, most_buffers: int) -> None:
        self._driver, self._backend, self._most_buffers = driver, backend, most_buffers
        self._guarded: weakref.WeakKeyDictionary[Program, Program | None] = (
            weakref.WeakKeyDictionary()
        )
        self._titles: dict[int, str] = {}  # By their numbers, the kernels not yet warned of.
        self._numbers = itertools.count(1)
        self._span: Span | None = None
        self._words: Any = host.ffi.new("uint32_t[2]")
        self.pointer: Pointer = host.ffi.cast(host.CHAR_POINTER, self._words)

    def applied(self, sequence: LaunchSequence) -> LaunchSequence | None:
        """The same launches with the buffer added; None if none of them needs it."""
        uses = tuple(self._guard(use, len(sequence.spans)) for use in sequence.uses)
        if uses == sequence.uses:
            return None
        return LaunchSequence(uses, (*sequence.spans, self._buffer()), sequence.work)

    def stand_in(self, program: Program) -> Program | None:
        """The program that runs in the place of this one, if one has been made."""
        return self._guarded.get(program)

    def report(self) -> None:
        if number := self._words[0]:
            self._words[0] = 0
            if title := self._titles.pop(number, None):
                import warnings

                warnings.warn(
                    f"the loops of {title} are too long for {self._driver}, which silently stops "
                    f"them after {LIMIT:,} iterations in all, so the result may be wrong: "
                    "use a current lavapipe, or another driver",
                    KernelWarning,
                    stacklevel=6,
                )

    def _guard(self, use: KernelUse, position: int) -> KernelUse:
        program = use.program
        if program not in self._guarded:
            from vkrun.spirv.passes.loop_sentinel import has_loops, with_sentinel

            guarded = None
            if has_loops(program.analysis, program.entry):
                self._titles[number := next(self._numbers)] = program.title
                module = with_sentinel(program.analysis, program.entry, number)
                guarded = program.derived(module)
            self._guarded[program] = guarded
        guarded = self._guarded[program]
        if guarded is None or len(use.arguments) >= self._most_buffers:
            return use
        return KernelUse(guarded, program.with_log(use.arguments, position))

    def _buffer(self) -> Span:
        """It is device memory where there is such a thing, so that launches can be queued."""
        if self._span is None:
            from vkrun.spirv.passes.loop_sentinel import COUNT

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
