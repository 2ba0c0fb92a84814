"""A cache of plans, within a budget of memory."""

from collections.abc import Iterable
from typing import NamedTuple

from vkrun.backends.protocol import Plan
from vkrun.runtime.launch.recent import RecentLaunches

MAX_BYTES = 512 << 20  # The newest plan does not count, so that any one plan can be kept.


class _CacheEntry(NamedTuple):
    """A plan, and the programs and storages that it cannot outlive."""

    plan: Plan
    owners: tuple[object, ...]


class PlanCache:
    """Owns its plans, and closes each one that it drops."""

    def __init__(self, recent: RecentLaunches) -> None:
        self._recent = recent
        self._entries: dict[object, _CacheEntry] = {}
        self._by_owner: dict[object, set[object]] = {}
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: object) -> Plan | None:
        kept = self._entries.get(key)
        return kept.plan if kept else None

    def add(self, key: object, plan: Plan, owners: Iterable[object]) -> None:
        kept = _CacheEntry(plan, tuple(set(owners)))
        for owner in kept.owners:
            self._by_owner.setdefault(owner, set()).add(key)
        self._entries[key] = kept
        self._bytes += plan.footprint

    def make_room(self) -> None:
        """Evict plans until an eighth of the budget is free, if the cache is over it.

        They are chosen at random, with large ones more likely. Evicting the oldest would rebuild
        every plan of a loop that is just too long to fit, where this rebuilds only a few.
        """
        if self._bytes > MAX_BYTES:
            import random  # Few programs get here, so the others need not load it.

            draw = random.Random(self._bytes).expovariate
            for key in sorted(
                self._entries, key=lambda key: draw(self._entries[key].plan.footprint)
            ):
                if self._bytes <= MAX_BYTES * 7 // 8:
                    break
                self._drop(key)

    def forget(self, owner: object) -> None:
        """Drop the plans that use a program or a storage that is going away."""
        for key in self._by_owner.pop(owner, ()):
            if key in self._entries:
                self._drop(key)

    def clear(self) -> None:
        for key in list(self._entries):
            self._drop(key)

    def _drop(self, key: object) -> None:
        plan, owners = self._entries[key]
        self._recent.forget(plan)
        del self._entries[key]
        self._bytes -= plan.footprint
        for owner in owners:
            self._by_owner.get(owner, set()).discard(key)
        plan.close()
