"""A measured row, its bars, and the statistics of both."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self


class Bar(NamedTuple):
    """`entry` may take `limit` times the best of `against`."""

    entry: str
    limit: float
    against: Sequence[str]


class Spread(NamedTuple):
    low: float  # The first quartile.
    median: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        if len(values) == 1:
            return cls(*[values[0]] * 3)
        return cls(*statistics.quantiles(values, method="inclusive"))


@dataclass
class Row:
    title: str
    bars: list[Bar]
    size: int = 0  # Bytes in each array.
    unit: str = "seconds"
    rounds: dict[str, list[float]] = field(default_factory=dict)  # An entry's figure in each.
    absent: dict[str, str] = field(default_factory=dict)  # With the reason.
    failed: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        return cls(**saved | {"bars": [Bar(*bar) for bar in saved["bars"]]})

    def spread(self, entry: str) -> Spread:
        return Spread.of(self.rounds[entry])

    def best_of(self, entries: Sequence[str]) -> str | None:
        measured = [entry for entry in entries if entry in self.rounds]
        return min(measured, key=lambda entry: self.spread(entry).median, default=None)

    def ratio(self, bar: Bar) -> Spread | None:
        """Taken within each round, so that a slow spell of the machine falls on both sides."""
        baseline = self.best_of(bar.against)
        if baseline is None or bar.entry not in self.rounds:
            return None
        pairs = zip(self.rounds[bar.entry], self.rounds[baseline], strict=True)
        return Spread.of([mine / theirs for mine, theirs in pairs])

    def figure(self, entry: str) -> str:
        """The median, and half the distance between the quartiles."""
        if entry not in self.rounds:
            reason = self.absent.get(entry, "").partition(" (")[0]
            return "failed" if entry in self.failed else reason
        low, median, high = self.spread(entry)
        if self.unit == "bytes":
            return f"{median / 2**20:,.0f} MiB"
        return f"{duration(median)} ±{(high - low) / 2 / median:.0%}"


def duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    value = seconds * scale
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"


def size_name(size: int) -> str:
    power = min((size.bit_length() - 1) // 10, 3)
    return f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def describe(row: Row) -> str:
    lines = [f"{row.title} (rounds: {max(map(len, row.rounds.values()), default=0)})"]
    lines += [f"  {entry:36}{row.figure(entry)}" for entry in row.rounds]
    lines += [f"  {entry:36}{reason}" for entry, reason in row.absent.items()]
    lines += [f"  {entry:36}FAILED: {reason}" for entry, reason in row.failed.items()]
    for bar in row.bars:
        if ratio := row.ratio(bar):
            verdict = "met   " if ratio.median <= bar.limit else "MISSED"
            lines.append(
                f"  {verdict} {bar.entry} / {row.best_of(bar.against)} = {ratio.median:.2f} "
                f"({ratio.low:.2f} to {ratio.high:.2f}), bar {bar.limit:g}"
            )
    return "\n".join(lines)
