"""How an MLIR function is called, on a device and on the reference alike."""

import abc
import functools
from collections.abc import Sequence

import numpy as np

from vkrun.base.errors import UnsupportedError
from vkrun.runtime.device.buffer import Buffer, empty
from vkrun.runtime.functions.signature import FunctionType, Signature
from vkrun.runtime.kernels.launchable import Grid, Push


class MlirFunction(abc.ABC):
    """A kernel or a function from MLIR. A subclass says how large its results are, and runs it."""

    push_constants = None  # Scalars are arguments like any other.
    local_size: tuple[int, int, int] | None
    _signature: Signature

    @property
    def signature(self) -> FunctionType:
        """The names, types and shapes of its inputs and results."""
        return self._signature.described()

    def __call__(
        self,
        *arguments: object,
        grid: Grid | None = None,
        threads: Grid | None = None,
        push: Push | None = None,
    ) -> object:
        """Run it. Given only the inputs, return the result, or a tuple if there are several.

        Given room for the results after the inputs, write them there. Only a `gpu.func` takes
        `grid` (workgroups) or `threads` (invocations), and nothing takes `push`.
        """
        has_stray_grid = self.local_size is None and (grid is not None or threads is not None)
        self._signature.check_call(arguments, push, has_stray_grid)
        complete = self._with_results(arguments)
        self._run(self._signature.as_real(complete), grid, threads)
        if len(arguments) > self._signature.input_count or not self._signature.results:
            return None
        results = tuple(complete[each.argument] for each in self._signature.results)
        return results if results[1:] else results[0]

    def _with_results(self, arguments: Sequence[object]) -> tuple[object, ...]:
        """Return the arguments of a call, with new arrays for the results if it has none."""
        signature = self._signature
        if len(arguments) != signature.input_count or len(arguments) == len(signature.parameters):
            return tuple(arguments)
        inputs, outputs = self.signature
        arrays = [x for x, type_ in zip(arguments, inputs, strict=True) if type_.shape is not None]
        buffers = [each for each in arrays if isinstance(each, Buffer)]
        is_on_device = buffers and len(buffers) == len(arrays)
        allocate = functools.partial(empty, buffers[0].engine) if is_on_device else np.zeros
        shapes, complete = self._result_shapes(arguments), list(arguments)
        for result, output in zip(signature.results, outputs, strict=True):
            if result.is_in_place:
                continue
            shape, what = shapes[result.argument], signature.labels[result.argument]
            try:
                complete.append(allocate(shape, output.dtype))
            except (MemoryError, ValueError):
                raise UnsupportedError(f"{what} has the shape {shape}: it is too large") from None
        return tuple(complete)

    def _result_shapes(self, inputs: Sequence[object]) -> dict[int, tuple[int, ...]]:
        """Return the shape of each trailing argument, by its position."""
        signature = self._signature
        trailing = [each for each in signature.results if not each.is_in_place]
        is_dynamic = any(None in (signature.parameters[x.argument].shape or ()) for x in trailing)
        sizes = self._dynamic_sizes(signature.as_real(tuple(inputs))) if is_dynamic else {}
        return {x.argument: signature.result_shape(x, sizes.get(x.argument, ())) for x in trailing}

    @abc.abstractmethod
    def _dynamic_sizes(self, inputs: tuple[object, ...]) -> dict[int, list[int]]:
        """Return the size of each `?` of each trailing argument, by that argument's position."""

    @abc.abstractmethod
    def _run(self, arguments: tuple[object, ...], grid: Grid | None, threads: Grid | None) -> None:
        """Run a call that has every argument."""
