"""What a strategy is, and how code outside the package adds one. This imports no xDSL."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from vkrun.compilers.mlir.dispatch.builder import GraphBuilder
    from vkrun.compilers.mlir.dispatch.regions import LinalgRegion


class Candidate(Protocol):
    """One way to run a region. It serves all regions of one fingerprint, so it holds no IR."""

    @property
    def is_preferred(self) -> bool:
        """Whether it may be the default. Otherwise only tuning can choose it."""

    def apply(self, region: "LinalgRegion", graph: "GraphBuilder") -> None:
        """Add the steps that replace a region.

        It may make new ops in front of the region's own, and hand them to `partitioner.add_ops`.
        Their regions are then offered to the other strategies. It must not change existing ops.
        """


# It gives a region's candidates, the best first, and none if it does not apply. It adds no step.
Strategy = Callable[["LinalgRegion", "GraphBuilder"], Sequence[Candidate]]
_registered: dict[str, Strategy] = {}


@contextlib.contextmanager
def registered(strategy: Strategy) -> Iterator[None]:
    """Offer each region to a strategy meanwhile, before vkrun's own."""
    _registered[token := os.urandom(8).hex()] = strategy
    try:
        yield
    finally:
        del _registered[token]


def strategies() -> list[Strategy]:
    """Return those that are registered now."""
    return [*_registered.values()]


def cache_key() -> list[str]:
    """Return a key that no other registration has, since the cache cannot see outside code."""
    return [*_registered]
