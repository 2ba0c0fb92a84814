"""A compiled MLIR kernel or function, as a callable."""

import itertools
import struct
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from vkrun.base import integers
from vkrun.base.errors import InputError, counted, quoted
from vkrun.executable import Allocate, Dispatch, Loop, Program, Require, Step, evaluate, push_format
from vkrun.runtime import signature as checks
from vkrun.runtime.device import Device
from vkrun.runtime.kernel import Kernel
from vkrun.runtime.launchable import Grid, Parameter, Push, label


class _Launch(NamedTuple):
    kernel: Kernel
    buffers: list[object]  # A temporary, or the position of an argument.
    grid: tuple[int, ...] | None
    push: bytes | None


class Function:
    push_constants = None  # Scalars are arguments like any other.

    def __init__(self, program: Program, device: Device) -> None:
        self.name = program.name
        self.device = device
        self._program = program
        self._kernels = [Kernel(code, device) for code in program.modules]
        uses = [
            (buffer, parameter)
            for dispatch in _dispatches(program.steps)
            for buffer, parameter in zip(
                dispatch.buffers, self._kernels[dispatch.module].parameters, strict=True
            )
        ]
        self.parameters: Sequence[Parameter] = [
            checks.parameter_for(
                argument,
                written=any(use.written for buffer, use in uses if buffer == number),
                read=argument.shape is None or any(x.read for n, x in uses if n == number),
            )
            for number, argument in enumerate(program.arguments)
        ]
        self._labels = [label(*each) for each in enumerate(self.parameters)]
        # Bufferisation takes each tensor to have memory of its own.
        used = sorted({buffer for buffer, use in uses if use.read or use.written})
        self._kept_apart = [
            (a, b)
            for a, b in itertools.permutations([x for x in used if x < len(self.parameters)], 2)
            if self.parameters[b].written
            and (program.arguments[a].is_tensor or program.arguments[b].is_tensor)
        ]
        self._in_words = {
            buffer
            for buffer, use in uses
            if buffer < len(program.arguments)
            and program.arguments[buffer].element[0] == "f"
            and program.arguments[buffer].element != use.element
        }
        takes_grid = any(dispatch.grid is None for dispatch in _dispatches(program.steps))
        self.local_size = self._kernels[0].local_size if takes_grid else None
        self.reads_yz = takes_grid and self._kernels[0].reads_yz
        self._lock = threading.Lock()  # Calls share the temporaries.
        self._temporaries: dict[tuple[int, int], object] = {}
        self._planned_for: list[object] | None = None
        self._launches: list[_Launch] = []

    def __call__(
        self,
        *arguments: object,
        grid: Grid | None = None,
        threads: Grid | None = None,
        push: Push | None = None,
    ) -> None:
        if len(arguments) != len(self.parameters):
            names = ", ".join(argument.name for argument in self._program.arguments)
            takes = f"{counted(len(self.parameters), 'argument')} ({names})"
            raise InputError(f"{quoted(self.name)} takes {takes}, but got {len(arguments)}")
        if push:
            raise InputError(f"{quoted(self.name)} takes its scalars as arguments, not pushed")
        if self.local_size is None and (grid is not None or threads is not None):
            raise InputError(f"{quoted(self.name)} chooses its own grid: leave it out")
        key = list(map(checks.fingerprint, arguments, self._program.arguments))
        with self._lock:
            if key != self._planned_for:
                self._plan(self._variables(arguments))
                self._planned_for = key
            for a, b in self._kept_apart:
                if checks.overlap(arguments[a], arguments[b]):
                    raise InputError(
                        f"{self._labels[a]} shares memory with {self._labels[b]}, which is "
                        "written; tensors are values, so pass a copy of one"
                    )
            values = list(arguments)
            for number in self._in_words:
                values[number] = checks.as_integers(values[number], self._labels[number])
            for kernel, buffers, own_grid, constants in self._launches:
                bound = [values[each] if type(each) is int else each for each in buffers]
                kernel(*bound, grid=own_grid or grid, threads=threads, push=constants)

    def _variables(self, values: Sequence[object]) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        for number, (value, argument) in enumerate(
            zip(values, self._program.arguments, strict=True)
        ):
            what = self._labels[number]
            if argument.shape is None:
                variables[str(number)] = checks.scalar_of(value, argument.element, what)
                continue
            for axis, size in enumerate(checks.sizes_of(value, argument, what)):
                variables[f"{number}.{axis}"] = size
        return variables

    def _plan(self, variables: dict[str, Any]) -> None:
        """Work out every launch first, so that a bad size leaves the arguments as they were."""
        launches, temporaries = [], {}
        declared: dict[int, tuple[int, bytes | None]] = {}

        def buffer(number: int) -> object:
            if number not in declared:
                return number
            nbytes, contents = declared[number]
            if (number, nbytes) not in temporaries:
                make: Any = bytearray if self.device._pinned_to_kompute else self.device.buffer
                earlier = self._temporaries.get((number, nbytes))
                temporaries[number, nbytes] = (
                    make(contents or nbytes) if earlier is None else earlier
                )
            return temporaries[number, nbytes]

        try:
            for step in self._unrolled(self._program.steps, variables):
                if isinstance(step, Allocate):
                    declared[step.buffer] = evaluate(step.nbytes, variables), step.contents
                    continue
                grid = step.grid and tuple(evaluate(size, variables) for size in step.grid)
                if grid and 0 in grid:
                    continue
                values = [evaluate(source, variables) for _, source in step.push]
                push = struct.pack(push_format(type_ for type_, _ in step.push), *values)
                bound = [buffer(number) for number in step.buffers]
                launches.append(
                    _Launch(self._kernels[step.module], bound, grid or None, push or None)
                )
        except (ZeroDivisionError, struct.error) as error:
            raise InputError(f"{quoted(self.name)} cannot work out a size: {error}") from None
        self._launches, self._temporaries = launches, temporaries

    def _unrolled(
        self, steps: list[Step], variables: dict[str, Any]
    ) -> Iterator[Allocate | Dispatch]:
        for step in steps:
            if isinstance(step, Loop):
                lower, upper, stride = (evaluate(bound, variables) for bound in step.bounds)
                if stride < 1:
                    raise InputError(f"a loop in {quoted(self.name)} has the step {stride}")
                for variables[step.variable] in range(lower, upper, stride):
                    yield from self._unrolled(step.steps, variables)
            elif isinstance(step, Require):
                sides = [evaluate(side, variables) for side in step.sides]
                if not integers.evaluate(step.comparison, sides, 64):
                    raise InputError(f"{quoted(self.name)}, {step.message.format(*sides)}")
            else:
                yield step

    def __repr__(self) -> str:
        return f"<vkrun MLIR function {quoted(self.name)} on {self.device.name}>"


def _dispatches(steps: list[Step]) -> Iterator[Dispatch]:
    for step in steps:
        if isinstance(step, Loop):
            yield from _dispatches(step.steps)
        elif isinstance(step, Dispatch):
            yield step
