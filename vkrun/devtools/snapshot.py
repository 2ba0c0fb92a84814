"""Copying the memory of a launch."""

from vkrun.backends import host
from vkrun.runtime.engine import Engine
from vkrun.runtime.interception import Launch
from vkrun.runtime.memref import Span
from vkrun.runtime.parameters import parameters_for
from vkrun.runtime.placement import group_overlaps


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
                with engine.using_backend() as backend:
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

    def launch(self) -> Launch:
        """The same launch on this copy. It is valid while this object lives."""
        original = self._launch
        spans = tuple(
            Span(
                None,
                host.address_of(self.argument(index)),
                span.size,
                span.format,
                shape=span.shape,
            )
            for index, span in enumerate(original.spans)
        )
        return Launch(original.program, spans, original.grid, original.push)
