"""An executable on a device, as a callable."""

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

from vkrun.base import files
from vkrun.base.errors import InputError, quoted
from vkrun.executable.function import Executable, Result
from vkrun.executable.sizes import Scope, Variable
from vkrun.executable.steps import Dispatch, steps_in
from vkrun.runtime.arguments.spans import describe
from vkrun.runtime.device.buffer import Buffer
from vkrun.runtime.device.plain_device import PlainDevice
from vkrun.runtime.functions import aliases, signature
from vkrun.runtime.functions.batches import Round
from vkrun.runtime.functions.globals import GlobalLoader
from vkrun.runtime.functions.index_bounds import BrokenAssumptionError
from vkrun.runtime.functions.mlir_function import MlirFunction
from vkrun.runtime.functions.temporaries import TemporaryMemory
from vkrun.runtime.functions.unroller import Temporary, UnrolledDispatch, unroll
from vkrun.runtime.kernels.kernel import Kernel
from vkrun.runtime.kernels.launchable import Grid
from vkrun.runtime.launch import checks
from vkrun.runtime.launch.program import Program
from vkrun.spirv.analysis.facts import Analysis

# A longer sequence is run in parts, which bounds the memory that its recorded commands take.
_MAX_DISPATCHES_PER_SUBMIT = 4096


class CompiledFunction(MlirFunction):
    """A compiled MLIR kernel or function. A call runs all its dispatches as one sequence."""

    def __init__(
        self,
        executable: Executable,
        device: PlainDevice,
        cautious: Callable[[], Any],
        subgroup_size: int | None = None,
        origin: files.Path | None = None,
        loader: GlobalLoader | None = None,
    ) -> None:
        """`cautious` compiles it again, with no fusion across arguments and no assumptions.

        That version runs a call whose memrefs overlap, or whose sizes break an assumption.
        """
        self.name = executable.name
        self.device = device
        self._executable, declared = executable, executable.signature.arguments
        loader = loader or GlobalLoader(device.engine)
        self._globals = loader.load(executable)
        self._required_size, self._origin = subgroup_size, origin
        self._programs = [self._program(code) for code in executable.modules]
        self._kernels: dict[tuple[int, tuple[int, ...]], Kernel] = {}
        dispatches = [step for step in steps_in(executable.steps) if isinstance(step, Dispatch)]
        for each in dispatches:
            if not each.spec:  # The device refuses it now, if it cannot run it.
                self._kernel(each.module, ())
        uses = [
            (buffer, use)
            for each in dispatches
            for buffer, use in zip(
                each.buffers, self._programs[each.module].parameters, strict=True
            )
            if buffer < len(declared)
        ]
        written = {buffer for buffer, use in uses if use.written}
        read = {buffer for buffer, use in uses if use.read}
        self._signature = signature.Signature(self.name, executable.signature, written, read)
        self.parameters, self._labels = self._signature.parameters, self._signature.labels
        # Bufferisation takes each tensor to have memory of its own.
        self._kept_apart = [
            (a, b)
            for a, b in itertools.permutations(sorted(read | written), 2)
            if b in written and (declared[a].is_tensor or declared[b].is_tensor)
        ]
        # These hold floats, which some kernel binds as integer words.
        self._in_words = {
            buffer
            for buffer, use in uses
            if declared[buffer].element.startswith("f") and declared[buffer].element != use.element
        }
        self._fused_apart = [
            (a, b)
            for a, b in executable.no_alias_pairs
            if not (declared[a].is_tensor or declared[b].is_tensor)
        ]
        self._cautious = functools.cache(
            lambda: CompiledFunction(cautious(), device, cautious, subgroup_size, origin, loader)
        )
        takes_grid = any(dispatch.grid is None for dispatch in dispatches)
        self.local_size = self._programs[0].entry.local_size if takes_grid else None
        self.reads_yz = takes_grid and self._programs[0].entry.reads_yz
        self._limits_depend_on_grid = takes_grid and any(each.limits for each in dispatches)
        self._lock = threading.Lock()  # Calls share the temporaries.
        self._own_memory = TemporaryMemory(device.engine)
        self._temporaries: dict[Temporary, object] = {}
        self._planned_for: list[object] | None = None
        self._dispatches: list[UnrolledDispatch] | None = []  # None if an assumption is broken.
        self._aliases: list[aliases.Alias] | None = None  # Those that the rounds were made for.
        self._copied: set[int] = set()  # The inputs that must be copied because of them.
        self._rounds: list[Round] = []

    def _dynamic_sizes(self, inputs: tuple[object, ...]) -> dict[int, list[int]]:
        variables, found = self._signature.variables(inputs), {}
        for result in self._executable.signature.results:
            if (sizes := self._sizes_of(result, variables)) is None:
                raise InputError(
                    f"the shape of {self._labels[result.argument]} of {quoted(self.name)} does not "
                    "follow from the shapes and integers of its inputs: give it that argument too"
                )
            found[result.argument] = [max(size, 0) for size in sizes]  # The call will say why.
        return found

    def _sizes_of(self, result: Result, variables: dict[Variable, Any]) -> list[int] | None:
        """Return a result's dynamic sizes, or None if they are not known before it has run."""
        try:
            sizes = [Scope(variables).evaluate(each) for each in result.sizes if each is not None]
        except (KeyError, ZeroDivisionError):
            return None
        return sizes if len(sizes) == len(result.sizes) else None

    def _run(self, arguments: tuple[object, ...], grid: Grid | None, threads: Grid | None) -> None:
        key = list(map(signature.fingerprint, arguments, self._executable.signature.arguments))
        groups = None
        if self._limits_depend_on_grid and self.local_size:
            title = self._programs[0].title
            if isinstance(grid, Buffer):  # Only the host can bound its indices.
                grid = grid.numpy().view("u4").tolist()
            key.append(groups := checks.chosen_grid(title, grid, threads, self.local_size))
        with self._lock:
            if key != self._planned_for:
                self._dispatches = self._unrolled(arguments, groups)
                self._planned_for, self._aliases = key, None
                self._leave_kompute_if_slow(arguments)
            if self._needs_caution(arguments):
                self._cautious()._run(arguments, grid, threads)
                return
            memory = self._memory_of(arguments)
            for each in self._rounds:
                if not each.run_together(self.device.engine, memory):
                    for dispatch in each.dispatches:
                        self._launch(dispatch, memory, grid, threads)

    def _needs_caution(self, arguments: Sequence[object]) -> bool:
        """Return whether the call that has just been planned must run as the cautious version."""
        return self._dispatches is None or any(
            aliases.overlap(arguments[a], arguments[b]) for a, b in self._fused_apart
        )

    def _version_for(self, arguments: Sequence[object]) -> "CompiledFunction":
        """Return the version that has run the last call, which had these arguments."""
        return self._cautious() if self._needs_caution(arguments) else self

    def _launch(
        self,
        dispatch: UnrolledDispatch,
        memory: dict[int | Temporary, object],
        grid: Grid | None = None,
        threads: Grid | None = None,
    ) -> None:
        kernel, bound = (
            self._kernel(dispatch.step.module, dispatch.spec),
            map(memory.get, dispatch.buffers),
        )
        kernel(*bound, grid=dispatch.grid or grid, threads=threads, push=dispatch.push or None)

    def _launches(self, arguments: Sequence[object]) -> list[tuple[Dispatch, Callable[[], None]]]:
        """Each dispatch of the last call, which had these arguments, to be launched on its own."""
        memory = self._memory_of(arguments)
        dispatches = (dispatch for each in self._rounds for dispatch in each.dispatches)
        return [(x.step, functools.partial(self._launch, x, memory)) for x in dispatches]

    def _program(self, code: bytes | Analysis, spec: Sequence[int] = ()) -> Program:
        program = Program(code, spec=dict(enumerate(spec)))
        program.origin = self._origin
        program.widens_accesses = self.device.engine.quirks.splits_vectors
        if (
            program.uses_subgroups
            and self._required_size in self.device.engine.target.subgroup_sizes
        ):
            program.subgroup_size = self._required_size
        return program

    def _kernel(self, module: int, spec: tuple[int, ...]) -> Kernel:
        if (module, spec) not in self._kernels:
            program = self._programs[module]
            chosen = self._program(program.analysis, spec) if spec else program
            self._kernels[module, spec] = Kernel(chosen, self.device)
        return self._kernels[module, spec]

    def _unrolled(
        self, arguments: Sequence[object], groups: tuple[int, int, int] | None
    ) -> list[UnrolledDispatch] | None:
        variables = self._signature.variables(arguments)
        for result in self._executable.signature.results:
            if (sizes := self._sizes_of(result, variables)) and min(sizes) >= 0:
                shape = self._signature.result_shape(result, sizes)
                self._signature.check_room(result, shape, variables)
        try:
            return unroll(self.name, self._executable.steps, Scope(variables), groups)
        except BrokenAssumptionError:
            return None

    def _plan(self, found: list[aliases.Alias]) -> None:
        def program_of(dispatch: UnrolledDispatch) -> Program:
            return self._kernel(dispatch.step.module, dispatch.spec).program

        dispatches, copied = aliases.resolve(found, self._dispatches or [], program_of)
        starts = range(0, len(dispatches), _MAX_DISPATCHES_PER_SUBMIT)
        parts = (dispatches[n : n + _MAX_DISPATCHES_PER_SUBMIT] for n in starts)
        rounds = [Round(part, program_of, self._signature) for part in parts]
        self._rounds, self._temporaries = rounds, self._own_memory.place(dispatches)
        self._aliases, self._copied = found, copied

    def _leave_kompute_if_slow(self, arguments: Sequence[object]) -> None:
        engine = self.device.engine
        if self.local_size is None and engine.backends.backend is None:
            pairs = zip(arguments, self._executable.signature.arguments, strict=True)
            nbytes = sum(describe(x).nbytes for x, declared in pairs if declared.shape)
            with engine.context.locked():
                engine.backends.leave_kompute_if_slow(nbytes)

    def _memory_of(self, arguments: Sequence[object]) -> dict[int | Temporary, object]:
        """Return what each buffer of the dispatches is in this call, and plan them if need be."""
        found = [
            self._alias(arguments, a, b)
            for a, b in self._kept_apart
            if aliases.overlap(arguments[a], arguments[b])
        ]
        if found != self._aliases:
            self._plan(found)
        memory: dict[Any, object] = {**dict(enumerate(arguments)), **self._globals}
        memory |= self._temporaries
        for number in self._copied:
            memory[number] = aliases.copy_of(arguments[number], self.device.engine)
        for number in self._in_words:
            memory[number] = signature.as_integers(memory[number], self._labels[number])
        return memory

    def _alias(self, arguments: Sequence[object], read: int, written: int) -> aliases.Alias:
        if self.parameters[read].written:
            raise InputError(
                f"{self._labels[read]} shares memory with {self._labels[written]}, and both are "
                "written: give each its own"
            )
        is_exact = aliases.are_identical(arguments[read], arguments[written])
        return aliases.Alias(read, written, is_exact)

    def __repr__(self) -> str:
        return f"<vkrun MLIR function {quoted(self.name)} on {self.device.name}>"
