"""The rows that time launches inside long-lived workers, and the row of peak memory."""

import functools
import os
import statistics
from collections.abc import Iterable, Iterator

from harness.results import Bar, Row, size_name
from harness.rounds import interleave, note_error
from harness.workers import PEERS, Pool, WorkerError

KIB, MIB = 1 << 10, 1 << 20
STAGED = ("C staged", "C polling a fence", "C polling an event")
IMPORTED = ("C imported", "C imported and polling")
FLOORS = STAGED + IMPORTED
OURS = ("vulkan", "kompute", "mgpu")
RIVALS = ("wgpu-py", "SlangPy")
FORCED = ("vulkan copying", "vulkan importing")
# Closer together around the size from which importing pays.
_CURVE = [n * KIB for n in (1, 4, 16, 64, 128, 256, 512)] + [n * MIB for n in (1, 4, 16, 128)]
_TURN_SECONDS = 0.008

Entries = dict[str, tuple[str, str]]  # By label: the contestant and its work.


def _doing(work: str, contestants: Iterable[str], suffix: str = "") -> Entries:
    return {name + suffix: (name, work) for name in contestants}


def _ahead(entries: Iterable[str]) -> list[Bar]:
    return [Bar(entry, 1, RIVALS) for entry in entries]


class Launches:
    def __init__(self, pool: Pool, effort: float, largest_buffer: int) -> None:
        self._pool, self._effort, self._largest = pool, effort, largest_buffer

    def small(self) -> Row:
        limits = {"vulkan": 1.1, "kompute": 1.25, "mgpu": 1.25}
        bars = [Bar(entry, limit, FLOORS) for entry, limit in limits.items()]
        row = Row("256 floats", bars + _ahead(OURS), KIB)
        return self._measure(row, _doing("repeat", FLOORS + OURS + PEERS), 5)

    def large(self) -> Row:
        bars = [Bar(entry, 1.05, FLOORS) for entry in ("vulkan", "mgpu")]
        bars.append(Bar("kompute", 1.05, STAGED))
        row = Row("3 x 32 MiB", bars + _ahead(OURS), 32 * MIB)
        return self._measure(row, _doing("repeat", FLOORS + OURS + PEERS), 10)

    def chain(self) -> Row:
        limits = dict.fromkeys(["vulkan", "mgpu", "vulkan replayed"], 1.1)
        bars = [Bar(entry, limit, STAGED) for entry, limit in limits.items()]
        entries = _doing("chain", STAGED) | {"vulkan replayed": ("vulkan", "replay")}
        entries |= _doing("chain", ("vulkan", "mgpu", "kp best", *RIVALS))
        return self._measure(
            Row("1,000 dependent launches", bars + _ahead(limits), KIB), entries, 7
        )

    def fresh(self) -> Row:
        return self._beside_repeated("New arrays at each call", "fresh")

    def kernels(self) -> Row:
        return self._beside_repeated("100 kernels in turn", "kernels")

    def curve(self, chosen: list[int] | None) -> Iterator[Row]:
        largest = self._largest
        for size in chosen or [*(size for size in _CURVE if size < largest), largest]:
            bars = [Bar("vulkan", 1.3, FLOORS), *_ahead(["vulkan"])]
            row = Row(f"3 x {size_name(size)}", bars, size)
            contestants = FLOORS + OURS + FORCED + PEERS
            if size > 32 * MIB:  # The others would take most of a run, and say nothing new.
                contestants = ("C staged", "C imported", *OURS, "kp best", *RIVALS)
            if size > _CURVE[-1]:  # All of them at once would not fit in memory.
                contestants = ("C staged", "C imported", "vulkan")
            # Three arrays each, and as much again for all but C imported.
            if size * 3 * (2 * len(contestants) - 1) > _physical_memory():
                row.absent = dict.fromkeys(contestants, "too little memory")
                yield row
            else:
                yield self._measure(row, _doing("repeat", contestants), 1.2)

    def memory(self) -> Row:
        size, importers = 128 * MIB, ("vulkan", "mgpu")
        bars = [Bar(entry, 1.1, [f"{entry} idle + arrays"]) for entry in importers]
        row = Row("Peak memory, 3 x 128 MiB", bars + _ahead(importers), size, "bytes")
        for name in ("C imported", *OURS, "kp best", *RIVALS):
            try:
                with self._pool.start(name) as worker:
                    worker.turn("repeat", 256, 0)
                    idle = worker.memory("VmRSS")
                    worker.turn("repeat", size // 4, 0)
                    row.rounds[name] = [worker.memory("VmHWM")]
            except WorkerError as error:
                note_error(row, name, error)
            else:
                if name in importers:
                    row.rounds[f"{name} idle + arrays"] = [idle + 3 * size]
        return row

    def _beside_repeated(self, title: str, work: str) -> Row:
        bars = [Bar(entry, 1.5, [f"{entry} repeated"]) for entry in OURS]
        entries = _doing(work, ("C staged", *OURS, "kp best", *RIVALS))
        entries |= _doing("repeat", ("C staged", *OURS), " repeated")
        return self._measure(Row(title, bars + _ahead(OURS), KIB), entries, 3)

    def _measure(self, row: Row, entries: Entries, seconds: float) -> Row:
        def turn(contestant: str, work: str) -> float:
            return statistics.median(
                self._pool.turn(contestant, work, row.size // 4, _TURN_SECONDS)
            )

        turns = {label: functools.partial(turn, *entry) for label, entry in entries.items()}
        interleave(row, turns, seconds * self._effort)
        self._pool.drop()
        return row


def _physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
