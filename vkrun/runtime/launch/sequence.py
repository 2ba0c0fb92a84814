"""Dispatches that run together, on memory that they share. A plain launch is a sequence of one."""

from collections.abc import Iterator
from typing import NamedTuple

from vkrun.backends.protocol import Work
from vkrun.runtime.arguments.memref import Span
from vkrun.runtime.arguments.parameters import Parameter, parameters_for
from vkrun.runtime.launch.program import Program


class KernelUse(NamedTuple):
    """A kernel with its arguments. A sequence may dispatch it many times."""

    program: Program
    arguments: tuple[int, ...]  # The position of each among the sequence's spans.

    @property
    def parameters(self) -> list[Parameter]:
        program, count = self.program, len(self.arguments)
        if count == len(program.parameters):
            return program.parameters
        return parameters_for(program.name, program.parameters, count)


class LaunchSequence(NamedTuple):
    """The stage of each dispatch in `work` is a position in `uses`."""

    uses: tuple[KernelUse, ...]
    spans: tuple[Span, ...]
    work: Work

    def spans_of(self, use: KernelUse) -> list[Span]:
        return [self.spans[index] for index in use.arguments]

    def parameters(self) -> Iterator[tuple[int, Parameter]]:
        """Every parameter of every use, with the position of its span."""
        for use in self.uses:
            yield from zip(use.arguments, use.parameters, strict=True)
