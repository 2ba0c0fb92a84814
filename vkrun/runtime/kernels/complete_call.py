"""Completing the arguments of a call: unused ones, RGB images and the targets of pointers."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from vkrun.base.errors import InputError
from vkrun.runtime.arguments import records
from vkrun.runtime.arguments.parameters import Parameter, label, parameters_for
from vkrun.runtime.arguments.spans import DeviceArray, view_of
from vkrun.runtime.device.buffer import new_buffer
from vkrun.runtime.device.engine import Engine
from vkrun.runtime.kernels.nested_pointers import NestedPointers
from vkrun.runtime.launch.program import Program
from vkrun.spirv.interface import Binding, ImageType

_NO_MEMORY = bytearray()  # The argument for a pointer whose address the caller gives.


class CompleteCall:
    """A call with one argument for each parameter, pointers included."""

    def __init__(
        self, engine: Engine, program: Program, arguments: Sequence[Any], push: Any
    ) -> None:
        self._engine = engine
        arguments = flattened(program, arguments)
        self._afterwards: list[Callable[[], None]] = []
        self._nested = NestedPointers(engine, program)
        self.kept = self._nested.buffers
        bound = [each for each in program.parameters if not each.is_pointer]
        if len(arguments) == sum(each.is_used for each in bound) < len(bound):
            rest = iter(arguments)
            arguments = [next(rest) if each.is_used else None for each in bound]
        elif not any(each.is_used for each in bound[len(arguments) :]):
            arguments = [*arguments, *[None] * (len(bound) - len(arguments))]
        parameters = parameters_for(program.name, bound, len(arguments))
        pairs = zip(arguments, parameters, strict=True)
        self.arguments = [
            self._filled(x, each, label(n, each)) for n, (x, each) in enumerate(pairs)
        ]
        self.push = dict(push) if isinstance(push, Mapping) else push
        pointers = [each for each in program.parameters if each.is_pointer]
        for pointer in pointers:
            value = self.push.get(pointer.name, 0) if isinstance(self.push, dict) else 0
            is_address = isinstance(value, numbers.Integral)
            self.arguments.append(_NO_MEMORY if is_address else value)
            if not is_address:
                self.push[pointer.name] = 0  # The backend knows where the memory will be.
        if isinstance(self.push, dict) and program.entry.push_constants and program.uses_addresses:
            self.push = self._nested.addressed(program.entry.push_constants, self.push)
        self._nested.refuse_overlaps(self.arguments, [*parameters, *pointers])
        check_layouts(program, self.arguments)

    def finish(self) -> None:
        for action in self._afterwards:
            action()
        self._nested.read_back()

    def _filled(self, argument: Any, parameter: Parameter, what: str) -> object:
        binding = parameter.binding
        assert binding is not None
        if argument is None and not parameter.is_used:
            zeros, is_recorded = placeholder(binding), self._engine.queue.recorders.current
            return new_buffer(self._engine, zeros) if is_recorded else zeros
        if binding.image and not isinstance(argument, DeviceArray):
            return self._with_alpha(argument, binding, binding.image, what)
        if binding.block and isinstance(argument, Mapping):
            return self._nested.addressed(binding.block, argument)
        return argument

    def _with_alpha(
        self, argument: object, binding: Binding, image: ImageType, what: str
    ) -> object:
        """Return an RGB array as RGBA, since devices have no images of three channels."""
        import numpy as np

        view, _ = view_of(argument, what)
        wanted = image.format.channels if image.format else 4
        if (view.shape or ())[len(image.axes) :] != (3,) or wanted != 4:
            return argument
        colours = np.asarray(view)
        is_scaled = image.sampled[0] == "f" and colours.dtype.kind in "iu"
        whole = np.full(
            (*colours.shape[:-1], 4), np.iinfo(colours.dtype).max if is_scaled else 1, colours.dtype
        )
        whole[..., :3] = colours
        whole.flags.writeable = not view.readonly
        if binding.written:
            self._afterwards.append(lambda: np.copyto(colours, whole[..., :3]))
        return whole


def _bindings_given(program: Program, count: int) -> list[Binding]:
    """Return the bindings that have an argument each, if so many are given."""
    bindings = [each for each in program.entry.bindings if each.kind != "sampler"]
    return bindings if count == len(bindings) else [each for each in bindings if each.is_used]


def list_lengths(program: Program, arguments: Sequence[object]) -> dict[Binding, int]:
    """Return how many items each array of buffers has that came as one list."""
    pairs = zip(_bindings_given(program, len(arguments)), arguments, strict=False)
    lengths = {binding: len(given) for binding, given in pairs if isinstance(given, (list, tuple))}
    if not all(lengths.values()):
        raise InputError(f"an array of buffers of {program.title} is given an empty list")
    return lengths


def flattened(program: Program, arguments: Sequence[object]) -> Sequence[object]:
    """Return the arguments, with the items of each array of buffers that came as one list."""
    bindings = _bindings_given(program, len(arguments))
    if len(arguments) != len(bindings):
        return arguments
    flat: list[object] = []
    for argument, binding in zip(arguments, bindings, strict=True):
        if binding.array_size == 1 or not isinstance(argument, (list, tuple)):
            flat.append(argument)
        elif binding.array_size in (None, len(argument)):
            flat += argument
        else:
            raise InputError(
                f"set {binding.set} binding {binding.binding} of {program.title} is an "
                f"array of {binding.array_size} buffers, but got {len(argument)}"
            )
    return flat


def check_layouts(program: Program, arguments: Sequence[object]) -> None:
    """Raise if the records of an argument do not match the struct that the kernel declares."""
    parameters = parameters_for(program.name, program.parameters, len(arguments))
    records.check_layouts(program.title, parameters, arguments, program.from_mlir)


def placeholder(binding: Binding, edge: int = 1) -> Any:
    """Return zeros that can be bound to a binding. `edge` is each side's length for an image."""
    import numpy as np

    image = binding.image
    if image is None:
        return np.zeros(binding.min_size + binding.stride, np.uint8)
    element, channels = image.format[:2] if image.format else (image.sampled, 1)
    sizes = [6 if axis == "L" and image.dimension == "cube" else edge for axis in image.axes]
    return np.zeros((*sizes, channels), f"{element[0]}{int(element[1:]) // 8}")
