"""A chain of tools that see each launch on its way to the device."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from vkrun.backends.protocol import Timing
from vkrun.runtime.arguments.memref import Span
from vkrun.runtime.launch.program import Program


class Launch(NamedTuple):
    """One dispatch of one kernel, as every front end gives it to the runtime."""

    program: Program
    spans: tuple[Span, ...]
    grid: Any  # Three sizes. Only on its way to the device may it be an `IndirectGrid`.
    push: bytes
    on_timing: Callable[[Timing], None] | None = None  # If given, it is timed and waited for.


# The rest of the chain. It says whether the launch ran, since an interceptor may hold one back.
Link = Callable[[Launch], bool]
Interceptor = Callable[[Launch, Link], bool]


class Chain:
    """Interceptors, in the order in which they see a launch."""

    def __init__(self) -> None:
        self.interceptors: list[Interceptor] = []

    def run(self, launch: Launch, last: Link) -> bool:
        link = last
        for interceptor in reversed(self.interceptors):
            link = functools.partial(_call, interceptor, link)
        return link(launch)


def _call(interceptor: Interceptor, proceed: Link, launch: Launch) -> bool:
    return interceptor(launch, proceed)
