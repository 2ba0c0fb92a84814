"""The `DispatchGraph`: all that a function does, between partitioning and code generation."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from xdsl.ir import SSAValue

from vkrun.compilers.mlir.dispatch.regions import (
    LinalgRegion,
    Region,
    ScheduledRegion,
    SharedRegion,
)
from vkrun.compilers.mlir.dispatch.roots import Roots
from vkrun.executable.function import Global
from vkrun.executable.sizes import Size, Variable
from vkrun.executable.steps import Allocate, Read, Require, RequireInside


class RegionDispatch(NamedTuple):
    """Runs a region as one kernel."""

    region: Region
    grid: Sequence[Size] | None  # None leaves it to the caller.
    workgroup_size: Sequence[Size]
    tuning_key: str = ""  # That of the linalg region for which a strategy has made it.


class HostIf(NamedTuple):
    """Runs one list of steps unless a condition is zero, and else the other."""

    condition: Size
    then: Sequence["Step"]
    otherwise: Sequence["Step"] = ()


class HostLoop(NamedTuple):
    """Repeats its steps for each value of a variable in `range(start, stop, stride)`."""

    variable: Variable
    start: Size
    stop: Size
    stride: Size
    steps: Sequence["Step"]


class AtLoad(NamedTuple):
    """Steps that run once, when the function is loaded. They see globals, and no argument."""

    steps: Sequence["Step"]


Step = (
    (Allocate | Read | Require | RequireInside)
    | (LinalgRegion | RegionDispatch)
    | (HostIf | HostLoop | AtLoad)
)


@dataclass(frozen=True, kw_only=True)
class DispatchGraph:
    """The steps of one function, in order. Its regions refer to ops of the function's IR.

    Partitioning leaves each `LinalgRegion` as a step of its own. Strategies replace those with
    dispatches, and only then can code be generated.
    """

    name: str
    arguments: Sequence[SSAValue]
    roots: Roots
    steps: Sequence[Step] = ()
    globals: Sequence[Global] = ()  # The buffers that outlast a call, such as weights.
    # For each linalg region that strategies have replaced, by its tuning key.
    candidate_counts: Mapping[str, int] = field(default_factory=dict)

    @functools.cached_property
    def dispatches(self) -> list[RegionDispatch]:
        """Each dispatch once, with those inside loops and branches."""
        return [step for step in walk(self.steps) if isinstance(step, RegionDispatch)]

    @functools.cached_property
    def first_lines(self) -> dict[str, set[int]]:
        """For each fingerprint, the first lines that its regions may report."""
        found: dict[str, set[int]] = {}
        for region in (each.region for each in self.dispatches):
            if isinstance(region, SharedRegion):
                found.setdefault(region.fingerprint.digest, set()).add(
                    region.fingerprint.first_line
                )
        return found

    @property
    def load_steps(self) -> list[Step]:
        """The steps that run once, when the function is loaded."""
        return [x for step in walk(self.steps) if isinstance(step, AtLoad) for x in step.steps]

    @property
    def no_alias_pairs(self) -> list[tuple[int, int]]:
        """The arguments that some kernel takes not to overlap."""
        return sorted({pair for each in self._scheduled for pair in each.linalg.no_alias_pairs})

    @property
    def makes_assumptions(self) -> bool:
        """Whether some call may be unable to use its fusions or its schedules."""
        return any(x.linalg.no_alias_pairs or x.assumption != 1 for x in self._scheduled)

    @property
    def _scheduled(self) -> list[ScheduledRegion]:
        return [x.region for x in self.dispatches if isinstance(x.region, ScheduledRegion)]


def walk(steps: Iterable[Step]) -> Iterator[Step]:
    """Yield each step, and after it the steps that it holds."""
    for step in steps:
        yield step
        if isinstance(step, HostIf):
            yield from walk([*step.then, *step.otherwise])
        elif isinstance(step, HostLoop | AtLoad):
            yield from walk(step.steps)


def rewritten(steps: Iterable[Step], rewrite: Callable[[Step], Iterable[Step]]) -> list[Step]:
    """Return the steps, with each one that holds no others replaced by what `rewrite` gives."""
    found: list[Step] = []
    for step in steps:
        if isinstance(step, HostIf):
            arms = rewritten(step.then, rewrite), rewritten(step.otherwise, rewrite)
            found.append(HostIf(step.condition, *arms))
        elif isinstance(step, HostLoop | AtLoad):
            found.append(step._replace(steps=rewritten(step.steps, rewrite)))
        else:
            found += rewrite(step)
    return found
