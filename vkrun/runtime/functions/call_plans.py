"""Turning a list of steps and the arguments of a call into launches, and keeping those."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vkrun.backends.target import Triple
from vkrun.base.errors import InputError
from vkrun.executable.function import Signature
from vkrun.executable.sizes import SizeScope, Variable
from vkrun.executable.steps import HostStep, dispatches_in
from vkrun.runtime.arguments.spans import describe
from vkrun.runtime.device.engine import Engine
from vkrun.runtime.functions import aliases, signature
from vkrun.runtime.functions.batches import Batch, Memory
from vkrun.runtime.functions.index_bounds import BrokenAssumptionError
from vkrun.runtime.functions.kernel_table import KernelTable
from vkrun.runtime.functions.signature import CallingConvention
from vkrun.runtime.functions.temporaries import TemporaryMemory
from vkrun.runtime.functions.unroller import UnrolledDispatch, unroll
from vkrun.runtime.kernels.kernel import Kernel
from vkrun.runtime.kernels.launchable import Grid

# A longer sequence is run in parts, which bounds the memory that its recorded commands take.
_MAX_DISPATCHES_PER_BATCH = 4096


class CallPlan(NamedTuple):
    """The launches of every call with the same sizes, scalars and overlaps."""

    batches: list[Batch]
    memory: Memory  # The globals and the temporaries.
    copied: set[int]  # The inputs that are copied first, since a result overlaps them.
    as_words: dict[int, str]  # The labels of the floats and i64 that some kernel binds as words.

    def bind(self, engine: Engine, arguments: Sequence[object]) -> Memory:
        """Return what each buffer of the dispatches is in one call."""
        memory = self.memory.copy()
        memory.update(enumerate(arguments))
        for number in self.copied:
            memory[number] = aliases.copy_of(arguments[number], engine)
        for number, label in self.as_words.items():
            memory[number] = signature.as_integers(memory[number], label)
        return memory

    def run(
        self, engine: Engine, arguments: Sequence[object], grid: Grid | None, threads: Grid | None
    ) -> None:
        """Launch every dispatch. One without a grid of its own gets the caller's."""
        memory = self.bind(engine, arguments)
        for batch in self.batches:
            batch.run(engine, memory, grid, threads)


class CallPlanner:
    """Plans the calls of one list of steps. It keeps the last plan, which a repeat uses again."""

    def __init__(
        self, name: str, declared: Signature, steps: Sequence[HostStep], kernels: KernelTable
    ) -> None:
        """Look at how the kernels use each argument. Raise if the device cannot run one of them."""
        self.steps, self._kernels, self._engine = steps, kernels, kernels.device.engine
        arguments, dispatches = declared.arguments, dispatches_in(steps)
        for each in dispatches:
            if not each.spec:
                kernels.kernel(each.module)
        uses = [
            (buffer, use)
            for each in dispatches
            for buffer, use in zip(each.buffers, kernels.parameters_of(each), strict=True)
            if buffer < len(arguments)
        ]
        written = {buffer for buffer, use in uses if use.written}
        read = {buffer for buffer, use in uses if use.read}
        self.convention = CallingConvention(name, declared, written, read)
        # Bufferisation takes each tensor to have memory of its own.
        self._tensor_pairs = {
            (a, b)
            for a, b in itertools.permutations(read | written, 2)
            if b in written and (arguments[a].is_tensor or arguments[b].is_tensor)
        }
        self._paired = sorted({number for pair in self._tensor_pairs for number in pair})
        self._as_words = {
            buffer: self.convention.labels[buffer]
            for buffer, use in uses
            if arguments[buffer].element.startswith(("f", "i64"))
            and arguments[buffer].element != (use.element or "").replace("u", "i")
        }
        self.temporaries = TemporaryMemory(self._engine)
        self._key: list[object] | None = None  # Stands for the call that `_dispatches` are for.
        self._dispatches: list[UnrolledDispatch] | None = None  # None if it breaks an assumption.
        self._overlaps: list[aliases.Alias] | None = None  # Those that `_plan` is for.
        self._plan: CallPlan | None = None

    def plan(
        self,
        arguments: Sequence[object],
        grid: Triple | None,
        globals_: Mapping[int, object],
        read: Mapping[Variable, int],
    ) -> CallPlan | None:
        """Return the plan of a call, or None if the call breaks an assumption of these steps.

        `read` has the values of the `Read` steps.
        """
        key = [*map(signature.fingerprint, arguments, self.convention.arguments), grid, read]
        if key != self._key:
            self._dispatches = self._unroll(arguments, grid, read)
            self._key, self._overlaps = key, None
        if self._dispatches is None:
            return None
        overlaps = [
            self._alias(arguments, a, b)
            for a, b in aliases.overlapping_pairs(arguments, self._paired)
            if (a, b) in self._tensor_pairs
        ]
        if overlaps != self._overlaps:
            self._leave_kompute_if_slow(arguments, self._dispatches)
            self._plan = self._new_plan(self._dispatches, overlaps, globals_, self.temporaries)
            self._overlaps = overlaps
        return self._plan

    def trial_plan(
        self, dispatches: list[UnrolledDispatch], globals_: Mapping[int, object]
    ) -> CallPlan:
        """Return a plan that runs only some dispatches, and is not kept."""
        return self._new_plan(dispatches, [], globals_, TemporaryMemory(self._engine))

    def _unroll(
        self, arguments: Sequence[object], grid: Triple | None, read: Mapping[Variable, int]
    ) -> list[UnrolledDispatch] | None:
        convention = self.convention
        variables = convention.variables(arguments)
        scope = SizeScope({**variables, **read})
        for result in convention.results:
            if (sizes := result.evaluate_sizes(scope)) and min(sizes) >= 0:
                convention.check_room(result, convention.result_shape(result, sizes), variables)
        try:
            return unroll(convention.name, self.steps, scope, grid)
        except BrokenAssumptionError:
            return None

    def _alias(self, arguments: Sequence[object], read: int, written: int) -> aliases.Alias:
        if self.convention.parameters[read].written:
            labels = self.convention.labels
            raise InputError(
                f"{labels[read]} shares memory with {labels[written]}, and both are written: "
                "give each its own"
            )
        is_exact = aliases.are_identical(arguments[read], arguments[written])
        return aliases.Alias(read, written, is_exact)

    def _leave_kompute_if_slow(
        self, arguments: Sequence[object], dispatches: Sequence[UnrolledDispatch]
    ) -> None:
        engine = self._engine
        if engine.backends.backend is None and all(each.grid for each in dispatches):
            pairs = zip(arguments, self.convention.arguments, strict=True)
            nbytes = sum(describe(x).nbytes for x, declared in pairs if declared.shape)
            with engine.context.locked():
                engine.backends.leave_kompute_if_slow(nbytes)

    def _new_plan(
        self,
        dispatches: list[UnrolledDispatch],
        overlaps: list[aliases.Alias],
        globals_: Mapping[int, object],
        temporaries: TemporaryMemory,
    ) -> CallPlan:
        def kernel_of(dispatch: UnrolledDispatch) -> Kernel:
            return self._kernels.kernel(dispatch.step.module, dispatch.spec)

        dispatches, copied = aliases.resolve(overlaps, dispatches, kernel_of)
        starts = range(0, len(dispatches), _MAX_DISPATCHES_PER_BATCH)
        parts = (dispatches[n : n + _MAX_DISPATCHES_PER_BATCH] for n in starts)
        batches = [Batch(part, kernel_of, self.convention) for part in parts]
        memory: Memory = dict([*globals_.items(), *temporaries.place(dispatches).items()])
        return CallPlan(batches, memory, copied, self._as_words)
