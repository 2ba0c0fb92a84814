"""A chain of tools that see each sequence of launches on its way to the device."""

import functools
from collections.abc import Callable, Sequence

from vkrun.runtime.launch.sequence import LaunchSequence

# The remainder of the chain. It returns False if an interceptor has rejected the result.
Link = Callable[[LaunchSequence], bool]
Interceptor = Callable[[LaunchSequence, Link], bool]


def run_chain(interceptors: Sequence[Interceptor], sequence: LaunchSequence, last: Link) -> bool:
    """Pass a sequence to the first interceptor, with a link to the others and then to `last`."""
    if not interceptors:
        return last(sequence)
    return interceptors[0](sequence, functools.partial(run_chain, interceptors[1:], last=last))
