"""Confirming missing barriers by the bytes that two dispatches have really touched."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vkrun.base.errors import counted, printable
from vkrun.devtools.applications.capture import SavedDispatch
from vkrun.devtools.applications.model.ordering import BarrierCandidate
from vkrun.devtools.applications.model.sync_steps import INDIRECT, BoundUse
from vkrun.devtools.applications.replay import Footprints
from vkrun.instruments.findings import Finding
from vkrun.instruments.footprint import READS, WRITES, AccessSite

Runs = NDArray[np.int64]  # Each row is a start and an end. They are in order, and apart.
_NO_RUNS: Runs = np.zeros((0, 2), np.int64)
_VERBS = {"read": "reads", "atomic load": "reads", "write": "writes", "atomic": "updates"}


def _conflicts(one: str, other: str) -> bool:
    """Return whether two kinds of access race. Two atomics do not, even in different dispatches."""
    are_atomic = one.startswith("atomic") and other.startswith("atomic")
    return not are_atomic and (one in WRITES or other in WRITES)


def unite(parts: Sequence[Runs]) -> Runs:
    runs = np.concatenate([_NO_RUNS, *parts])
    if not runs.size:
        return runs
    runs = runs[np.argsort(runs[:, 0], kind="stable")]
    reach = np.maximum.accumulate(runs[:, 1])
    firsts = np.flatnonzero(np.r_[True, runs[1:, 0] > reach[:-1]])
    return np.stack([runs[firsts, 0], reach[np.r_[firsts[1:] - 1, -1]]], axis=1)


def intersect(one: Runs, other: Runs) -> Runs:
    first = np.searchsorted(other[:, 1], one[:, 0], "right")
    counts = np.maximum(np.searchsorted(other[:, 0], one[:, 1], "left") - first, 0)
    mine = np.repeat(np.arange(len(one)), counts)
    theirs = first[mine] + np.arange(len(mine)) - np.repeat(np.cumsum(counts) - counts, counts)
    starts, ends = (
        np.maximum(one[mine, 0], other[theirs, 0]),
        np.minimum(one[mine, 1], other[theirs, 1]),
    )
    return np.stack([starts, ends], axis=1)


def dispatches_in(candidates: Sequence[BarrierCandidate]) -> set[int]:
    """Return the numbers of the dispatches whose footprints decide these candidates."""
    longest = {id(each.earlier): each for each in sorted(candidates, key=lambda x: x.earlier_count)}
    numbers = {each.later for each in candidates if each.later_use.stage != INDIRECT}
    for each in longest.values():
        if each.earlier_use.stage != INDIRECT:
            numbers.update(each.earlier[: each.earlier_count])
    return numbers


class _Touch(NamedTuple):
    """One dispatch's accesses of one kind to a storage, through one argument."""

    saved: SavedDispatch
    kind: str
    what: str
    start: int  # Of the argument, in the storage.
    runs: Runs  # In the storage.
    sites: Sequence[AccessSite]

    def site_at(self, byte: int) -> tuple[str, int] | tuple[None, None]:
        """Return the source line whose accesses lie most closely around a byte."""
        near = [
            x for x in self.sites if x.kind == self.kind and x.start <= byte - self.start < x.end
        ]
        site = min(near, key=lambda each: each.end - each.start, default=None)
        return (site.file, site.line) if site else (None, None)


class MissingBarrier(NamedTuple):
    """A finding, with its two dispatches."""

    earlier: SavedDispatch
    later: SavedDispatch
    finding: Finding


class BarrierJudge:
    """Decides candidates. A dispatch that has no footprints is taken to touch nothing."""

    def __init__(
        self, saved: Mapping[int, SavedDispatch], footprints: Mapping[int, Footprints]
    ) -> None:
        self._saved, self._footprints = saved, footprints
        # For each list of earlier dispatches: how many are in the union, and their runs by kind.
        self._unions: dict[int, tuple[int, dict[str, Runs]]] = {}

    def confirm(self, candidates: Sequence[BarrierCandidate]) -> Iterator[MissingBarrier]:
        """Yield a finding for each pair of dispatches that conflict, up to one for a candidate."""
        reported = set()
        for candidate in candidates:
            window = np.array([[candidate.start, candidate.end]], np.int64)
            union = self._union(candidate)
            for later in self._touches(candidate.later, candidate.later_use):
                runs = intersect(later.runs, window)
                if any(_conflicts(x, later.kind) and intersect(runs, union[x]).size for x in union):
                    found = next(self._conflicts_with(candidate, later._replace(runs=runs)))
                    if (pair := (found.earlier.number, found.later.number)) not in reported:
                        reported.add(pair)
                        yield found

    def _touches(self, number: int, use: BoundUse) -> Iterator[_Touch]:
        if (saved := self._saved.get(number)) is None:
            return
        if use.stage == INDIRECT:
            yield _Touch(saved, "read", "its grid", use.start, np.array([[use.start, use.end]]), ())
            return
        for key, (what, (runs, sites)) in self._footprints.get(number, {}).items():
            storage, start = saved.places[key]
            for kind in runs if storage is use.storage else ():
                if kind in (WRITES if use.writes else READS):
                    yield _Touch(saved, kind, what, start, runs[kind] + start, sites)

    def _union(self, candidate: BarrierCandidate) -> dict[str, Runs]:
        """Return all that a candidate's earlier dispatches touch. Their list only ever grows."""
        done, union = self._unions.get(id(candidate.earlier), (0, {}))
        added: dict[str, list[Runs]] = {}
        for number in candidate.earlier[done : candidate.earlier_count]:
            for touch in self._touches(number, candidate.earlier_use):
                added.setdefault(touch.kind, []).append(touch.runs)
        union |= {kind: unite([union.get(kind, _NO_RUNS), *runs]) for kind, runs in added.items()}
        self._unions[id(candidate.earlier)] = max(done, candidate.earlier_count), union
        return union

    def _conflicts_with(
        self, candidate: BarrierCandidate, later: _Touch
    ) -> Iterator[MissingBarrier]:
        for number in reversed(candidate.earlier[: candidate.earlier_count]):
            for earlier in self._touches(number, candidate.earlier_use):
                shared = intersect(earlier.runs, later.runs)
                if shared.size and _conflicts(earlier.kind, later.kind):
                    yield MissingBarrier(
                        earlier.saved, later.saved, _finding(earlier, later, shared)
                    )


def _finding(earlier: _Touch, later: _Touch, shared: Runs) -> Finding:
    first, count = int(shared[0, 0]), int(np.diff(shared).sum())
    (file, line), (other_file, other_line) = later.site_at(first), earlier.site_at(first)
    where = f"{printable(file)}:{line}: " if file else ""
    other_where = f" at {printable(other_file)}:{other_line}" if other_file else ""
    message = (
        f"{where}missing barrier: it {_VERBS[later.kind]} {counted(count, 'byte')} of "
        f"{later.what}, from offset {first - later.start:,}, which {earlier.saved} "
        f"{_VERBS[earlier.kind]} as {earlier.what}{other_where}, and nothing orders the two"
    )
    other = {"kernel": earlier.saved.kernel, "dispatch": earlier.saved.number}
    other |= {
        "access": earlier.kind,
        "memory": earlier.what,
        "file": other_file,
        "line": other_line,
    }
    details = {"access": later.kind, "memory": later.what, "offset": first - later.start}
    return Finding(
        "missing_barrier", message, details | {"bytes": count, "other": other}, file, line
    )
