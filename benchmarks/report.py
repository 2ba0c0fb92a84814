"""Rewrite the tables and the plot of launches in the docs, from runs saved by launch.py."""

import argparse
import json
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from harness import building, plot
from harness.results import Bar, Row, size_name

RESULTS = building.BENCHMARKS.parent / "docs" / "performance.md"
METHOD = building.BENCHMARKS / "README.md"
_TIMES_SHOWN = "small", "large", "chain", "cli", "runner"


class Run(NamedTuple):
    machine: dict[str, Any]
    rows: dict[str, Row]
    curve: dict[int, Row]

    @classmethod
    def read(cls, path: Path) -> "Run":
        saved = json.loads(path.read_text())
        rows = {name: Row.from_json(row) for name, row in saved["rows"].items()}
        curve = [rows.pop(name) for name in list(rows) if name.startswith("curve")]
        return cls(saved["machine"], rows, {row.size: row for row in curve})


def table(heads: Sequence[str], runs: Sequence[Run], lines: Iterable[Sequence[str]]) -> str:
    """After `heads` comes a column for each run."""
    top = [*heads, *(run.machine["label"] for run in runs)]
    rule = "|" + "---|" * len(heads) + "--:|" * len(runs)
    first, *rest = (f"| {' | '.join(cells)} |" for cells in [top, *lines])
    return "\n".join([first, rule, *rest])


def baseline(bar: Bar) -> str:
    if len(bar.against) == 1:
        return bar.against[0]
    return "The best C" if "C imported" in bar.against else "The best staged C"


def cell(row: Row | None, bar: Bar) -> str:
    ratio = row.ratio(bar) if row else None
    if ratio is None:
        return ""
    median = f"{ratio.median:.2f}"
    return median if ratio.low == ratio.high else f"{median} ({ratio.low:.2f}-{ratio.high:.2f})"


def worst_of_curve(run: Run, bar: Bar) -> str:
    rows = [row for row in run.curve.values() if row.ratio(bar)]
    worst = max(rows, key=lambda row: row.ratio(bar).median, default=None)
    return f"{cell(worst, bar)} at {size_name(worst.size)}" if worst else ""


def ratios(runs: Sequence[Run], against_rivals: bool) -> str:
    def line(title: str, bar: Bar, cells: Iterable[str]) -> list[str]:
        middle = [] if against_rivals else [baseline(bar)]
        return [title, bar.entry, *middle, *cells]

    def chosen(row: Row) -> list[Bar]:
        return [bar for bar in row.bars if ("wgpu-py" in bar.against) == against_rivals]

    lines = [
        line("" if index else row.title, bar, (cell(run.rows.get(name), bar) for run in runs))
        for name, row in runs[0].rows.items()
        for index, bar in enumerate(chosen(row))
    ]
    for row in list(runs[0].curve.values())[:1]:
        for bar in chosen(row):
            lines.append(line("The worst size", bar, (worst_of_curve(run, bar) for run in runs)))
    return table(["Work", "vkrun", *([] if against_rivals else ["Against"])], runs, lines)


def times(runs: Sequence[Run]) -> str:
    """The cost of each baseline, which turns the ratios into times."""

    def best(row: Row | None, bar: Bar) -> str:
        entry = row and row.best_of(bar.against)
        return row.figure(entry) + f" ({entry})" * (len(bar.against) > 1) if entry else ""

    lines = [
        [row.title, label, *(best(run.rows.get(name), bar) for run in runs)]
        for name, row in runs[0].rows.items()
        for label, bar in {
            baseline(bar): bar for bar in row.bars if "wgpu-py" not in bar.against
        }.items()
        if name in _TIMES_SHOWN and bar.against[0].startswith(("C ", "import", "empty"))
    ]
    return table(["Work", "Baseline"], runs, lines)


def machines(runs: Sequence[Run]) -> str:
    columns = [
        {
            "Driver": run.machine["driver"],
            "Processor": f"{run.machine['processor']}, {run.machine['cores']} cores",
            **run.machine["versions"],
        }
        for run in runs
    ]
    facts = dict.fromkeys(fact for column in columns for fact in column)
    return table([""], runs, ([fact, *(c.get(fact, "") for c in columns)] for fact in facts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="one file for each driver")
    runs = [Run.read(path) for path in parser.parse_args().results]
    sections = [
        (RESULTS, "launches", ratios(runs, against_rivals=False)),
        (RESULTS, "rivals", ratios(runs, against_rivals=True)),
        (METHOD, "times", times(runs)),
        (METHOD, "machines", machines(runs)),
    ]
    for path, name, text in sections:
        page = path.read_text("utf-8")
        if not (found := re.search(rf"<!-- {name} -->\n(.*?)<!-- end -->", page, re.DOTALL)):
            sys.exit(f"{path} has no marker <!-- {name} -->")
        path.write_text(f"{page[: found.start(1)]}\n{text}\n\n{page[found.end(1) :]}", "utf-8")
    curves = {run.machine["label"]: run.curve for run in runs}
    plot.draw(curves, RESULTS.parent / "images" / "launches.png")


if __name__ == "__main__":
    main()
