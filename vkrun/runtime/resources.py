"""The arguments that need work before a launch: left out, RGB, or given for a pointer."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from vkrun.base.errors import InputError
from vkrun.runtime.arguments import Resident, view_of
from vkrun.runtime.buffer import Buffer
from vkrun.runtime.engine import EngineOwner
from vkrun.runtime.parameters import Parameter, label, parameters_for
from vkrun.runtime.program import Program
from vkrun.spirv.interface import Array, Binding, ImageType, Scalar, Type


class FullCall:
    """A call with one argument for each parameter, pointers included."""

    def __init__(
        self, device: EngineOwner, program: Program, arguments: Sequence[Any], push: Any
    ) -> None:
        self._device = device
        self._afterwards: list[Callable[[], None]] = []
        self.kept: list[Buffer] = []  # Those whose addresses it holds.
        bound = [each for each in program.parameters if not each.is_pointer]
        if len(arguments) == sum(each.is_used for each in bound) < len(bound):
            rest = iter(arguments)
            arguments = [next(rest) if each.is_used else None for each in bound]
        parameters = parameters_for(program.name, bound, len(arguments))
        pairs = zip(arguments, parameters, strict=True)
        self.arguments = [
            self._filled(x, each, label(n, each)) for n, (x, each) in enumerate(pairs)
        ]
        self.push = dict(push) if isinstance(push, Mapping) else push
        for pointer in program.entry.pointers:
            value = self.push.get(pointer.name, 0) if isinstance(self.push, dict) else 0
            is_address = isinstance(value, numbers.Integral)
            self.arguments.append(bytearray() if is_address else value)
            if not is_address:
                self.push[pointer.name] = 0  # The backend knows where the memory will be.
        if isinstance(self.push, dict) and program.entry.push_constants and program.uses_addresses:
            self.push = self._addressed(program.entry.push_constants, self.push)

    def finish(self) -> None:
        for action in self._afterwards:
            action()

    def _filled(self, argument: Any, parameter: Parameter, what: str) -> object:
        binding = parameter.binding
        assert binding is not None
        if argument is None and not parameter.is_used:
            return placeholder(binding)
        if binding.image and not isinstance(argument, Resident):
            return self._with_alpha(argument, binding, binding.image, what)
        if binding.block and isinstance(argument, Mapping):
            return self._addressed(binding.block, argument)
        return argument

    def _with_alpha(
        self, argument: object, binding: Binding, image: ImageType, what: str
    ) -> object:
        """Devices have no images of three channels."""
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

    def _addressed(self, layout: Type, value: Any) -> Any:
        """The members of a block, with an address in the place of each array for a pointer."""
        if isinstance(layout, Scalar):
            if not layout.pointee or isinstance(value, numbers.Integral):
                return value
            self.kept.append(value if isinstance(value, Buffer) else self._uploaded(value))
            return self.kept[-1].address
        if isinstance(layout, Array):
            is_list = isinstance(value, (list, tuple))
            return [self._addressed(layout.element, each) for each in value] if is_list else value
        types = {key: member.type for key, member in zip(layout.keys, layout.members, strict=True)}
        if not isinstance(value, Mapping):
            return value
        return {k: self._addressed(types[k], x) if k in types else x for k, x in value.items()}

    def _uploaded(self, array: object) -> Buffer:
        if self._device._engine.recorders.current:
            raise InputError("a pointer to host memory cannot be recorded: use device.buffer()")
        buffer = Buffer(self._device, array)
        if not view_of(array, "a pointer's target")[0].readonly:
            self._afterwards.append(lambda: buffer.read_into(array))
        return buffer


def placeholder(binding: Binding, edge: int = 1) -> Any:
    """Zeros that can be bound to a binding. `edge` is the length of each side of an image."""
    import numpy as np

    image = binding.image
    if image is None:
        return np.zeros(binding.min_size + binding.stride, np.uint8)
    element, channels = image.format[:2] if image.format else (image.sampled, 1)
    sizes = [6 if axis == "L" and image.dimension == "cube" else edge for axis in image.axes]
    return np.zeros((*sizes, channels), f"{element[0]}{int(element[1:]) // 8}")
