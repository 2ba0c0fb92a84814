"""Copying the memory of a launch."""

from vkrun.backends import host
from vkrun.runtime.arguments.parameters import parameters_for
from vkrun.runtime.device.engine import Engine
from vkrun.runtime.launch.interception import Launch
from vkrun.runtime.launch.placement import group_overlaps
from vkrun.spirv.interface import Scalar, has_pointer


class Snapshot:
    """A copy on the host of all the memory that a launch can see, with its overlaps kept."""

    def __init__(self, engine: Engine, launch: Launch) -> None:
        program = launch.program
        self.parameters = parameters_for(program.name, program.parameters, len(launch.spans))
        self._launch = launch
        self.groups = group_overlaps(launch.spans, [p.written for p in self.parameters])
        self.regions = [bytearray(group.size) for group in self.groups]
        for group, region in zip(self.groups, self.regions, strict=True):
            if group.storage:
                with engine.context.using_backend() as backend:
                    backend.read(
                        host.ffi.from_buffer(region), group.storage, group.start, group.size
                    )
            else:
                host.ffi.memmove(region, host.pointer_to(group.start), group.size)
        self.places = {
            index: (number, offset)
            for number, group in enumerate(self.groups)
            for index, offset in group.members
        }

    def argument(self, index: int) -> memoryview:
        number, offset = self.places[index]
        return memoryview(self.regions[number])[offset : offset + self._launch.spans[index].size]


def has_other_addresses(launch: Launch) -> bool:
    """Whether any address is inside a buffer, or was given as a number."""
    program = launch.program
    pointers = launch.spans[len(launch.spans) - len(program.entry.pointers) :]
    blocks = [x.block for x in (*program.entry.bindings, *program.entry.pointers) if x.block]
    pushed = program.entry.push_constants.members if program.entry.push_constants else ()
    types = [*blocks, *(x.type for x in pushed if not isinstance(x.type, Scalar))]
    is_plain = pointers and all(span.size for span in pointers) and not any(map(has_pointer, types))
    return program.uses_addresses and not is_plain
