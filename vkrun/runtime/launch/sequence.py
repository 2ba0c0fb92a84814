"""Dispatches that run together, on memory that they share. A plain launch is a sequence of one."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from vkrun.backends.protocol import IndirectGrid, Timing, Work
from vkrun.instruments.settings import ArgumentLabel, DispatchSettings, KernelMemory
from vkrun.runtime.arguments.memref import Span
from vkrun.runtime.arguments.parameters import Parameter, label, parameters_for
from vkrun.runtime.launch.program import Program

# What the user calls each span that they have passed, by its position among the spans.
Labels = Mapping[int, ArgumentLabel]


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
    """What every front end gives the runtime. Each dispatch in `work` names one of the `uses`."""

    uses: tuple[KernelUse, ...]
    spans: tuple[Span, ...]
    work: Work
    labels: Labels | None = None  # None if the user has called the kernel itself.
    on_timing: Callable[[Timing], None] | None = None  # If given, it is timed and waited for.

    def spans_of(self, use: KernelUse) -> list[Span]:
        return [self.spans[index] for index in use.arguments]

    def parameters(self) -> Iterator[tuple[int, Parameter]]:
        """Yield every parameter of every use, with the position of its span."""
        for use in self.uses:
            yield from zip(use.arguments, use.parameters, strict=True)

    def dispatches(self) -> Iterator["LaunchSequence"]:
        """Yield a sequence of one for each dispatch, whose spans are the kernel's arguments."""
        for stage, grid, push in self.work:
            use, labels = self.uses[stage], self.labels
            if labels is not None:
                labels = {n: labels[x] for n, x in enumerate(use.arguments) if x in labels}
            uses = (KernelUse(use.program, tuple(range(len(use.arguments)))),)
            spans = tuple(self.spans_of(use))
            yield LaunchSequence(uses, spans, ((0, grid, push),), labels, self.on_timing)

    def arguments_of(self, use: KernelUse) -> list[KernelMemory]:
        """Describe the arguments of a use for the tools that know no device."""
        described = []
        for index, parameter in enumerate(use.parameters):
            position, name = use.arguments[index], ArgumentLabel(index, label(index, parameter))
            if self.labels is not None:
                of_kernel = name._replace(text=f"{name.text} of {use.program.title}")
                name = self.labels.get(position, of_kernel)
            storage, start, size, format_, _, shape = self.spans[position]
            described.append(
                KernelMemory(storage, start, size, name, parameter.binding, format_, shape)
            )
        return described

    def settings(self) -> DispatchSettings:
        """Describe a sequence of one dispatch, whose grid is known."""
        [(stage, grid, push)] = self.work
        assert not isinstance(grid, IndirectGrid)
        return DispatchSettings(self.arguments_of(self.uses[stage]), grid, push)


def concatenate(sequences: Iterable[LaunchSequence]) -> LaunchSequence:
    """Return one sequence that does the work of several, in their order."""
    positions: dict[Span, int] = {}
    uses, work = list[KernelUse](), []
    for each in sequences:
        work += [(len(uses) + stage, grid, push) for stage, grid, push in each.work]
        for use in each.uses:
            arguments = [positions.setdefault(span, len(positions)) for span in each.spans_of(use)]
            uses.append(KernelUse(use.program, tuple(arguments)))
    return LaunchSequence(tuple(uses), tuple(positions), tuple(work))
