"""How an MLIR function is called, on a device and on the reference alike."""

import abc
import functools
from collections.abc import Sequence

import numpy as np

from vkrun.backends.target import Triple
from vkrun.base.errors import InputError, UnsupportedError, quoted
from vkrun.runtime.device.buffer import Buffer, empty
from vkrun.runtime.functions.signature import PYTHON_VALUES, CallingConvention, FunctionType
from vkrun.runtime.kernels.launchable import Grid, Push


class Runner(abc.ABC):
    """What runs the calls of an MLIR function: a device, or the reference."""

    convention: CallingConvention
    local_size: Triple | None = None  # None unless the caller gives a grid.
    reads_yz = False  # Whether the result can depend on that grid's y or z.

    @abc.abstractmethod
    def run(self, arguments: tuple[object, ...], grid: Grid | None, threads: Grid | None) -> None:
        """Run a call that has every argument."""

    @abc.abstractmethod
    def dynamic_sizes(self, inputs: tuple[object, ...]) -> dict[int, list[int]]:
        """Return the size of each `?` of each trailing argument, by that argument's position."""

    def result_shapes(self, inputs: Sequence[object]) -> dict[int, tuple[int, ...]]:
        """Return the shape of each trailing argument, by its position."""
        convention = self.convention
        trailing = [each for each in convention.results if not each.is_in_place]
        is_dynamic = any(None in (convention.arguments[x.argument].shape or ()) for x in trailing)
        sizes = self.dynamic_sizes(convention.as_arrays(tuple(inputs))) if is_dynamic else {}
        return {x.argument: convention.result_shape(x, sizes.get(x.argument, ())) for x in trailing}

    def with_results(self, arguments: Sequence[object]) -> tuple[object, ...]:
        """Return the arguments of a call, with new arrays for the results if it has none."""
        convention = self.convention
        if len(arguments) != convention.input_count or len(arguments) == len(convention.arguments):
            return tuple(arguments)
        arrays = [
            each
            for number, each in enumerate(arguments)
            if not convention.is_scalar(number) and type(each) not in PYTHON_VALUES
        ]
        buffers = [each for each in arrays if isinstance(each, Buffer)]
        is_on_device = buffers and len(buffers) == len(arrays)
        allocate = functools.partial(empty, buffers[0].engine) if is_on_device else np.zeros
        complete = list(arguments)
        for number, shape in self.result_shapes(arguments).items():
            try:
                complete.append(allocate(shape, convention.types[number].dtype))
            except (MemoryError, ValueError):
                what = convention.labels[number]
                raise UnsupportedError(f"{what} has the shape {shape}: it is too large") from None
        return tuple(complete)


class MlirFunction:
    """A kernel or a function from MLIR, as a callable."""

    push_constants = None  # Scalars are arguments like any other.

    def __init__(self, runner: Runner) -> None:
        self.runner = runner  # For vkrun's own code.
        self.name, self.parameters = runner.convention.name, runner.convention.parameters
        self.local_size, self.reads_yz = runner.local_size, runner.reads_yz

    @property
    def signature(self) -> FunctionType:
        """The names, types and shapes of its inputs and results."""
        return self.runner.convention.function_type()

    def __call__(
        self,
        *arguments: object,
        grid: Grid | None = None,
        threads: Grid | None = None,
        push: Push | None = None,
    ) -> object:
        """Run the function. Given only its inputs, return the result, or a tuple of several.

        Args:
            *arguments: The inputs, and then optionally arrays to write the results into.
            grid: How many workgroups to launch. Only a `gpu.func` takes it.
            threads: How many invocations to launch, in place of `grid`.
            push: Refused, since MLIR takes its scalars as arguments.
        """
        runner = self.runner
        convention = runner.convention
        is_complete = len(arguments) == len(convention.arguments)
        if not is_complete:
            convention.check_count(arguments)
        if push:
            raise InputError(f"{quoted(self.name)} takes its scalars as arguments, not pushed")
        if self.local_size is None and (grid is not None or threads is not None):
            raise InputError(f"{quoted(self.name)} chooses its own grid: leave it out")
        complete = arguments if is_complete else runner.with_results(arguments)
        runner.run(convention.as_arrays(complete), grid, threads)
        if len(arguments) > convention.input_count or not convention.results:
            return None
        results = tuple(complete[each.argument] for each in convention.results)
        return results if results[1:] else results[0]
