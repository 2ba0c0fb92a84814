"""Rewrite the table and the chart of docs/performance.md, from what `race.py --json` saved."""

import json
import re
import sys
from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure

PAGE = Path(__file__).parents[2] / "docs/performance.md"
HEAD = "| Workload | vkrun, ms | IREE, ms | Ratio | First result, s | Temporaries, KiB |"


def row(name, figures):
    ours, theirs = figures["vkrun"], figures["IREE"]
    times = " | ".join(f"{each['seconds'] * 1e3:.1f}" for each in (ours, theirs))
    firsts = f"{ours['first']:.1f} ({theirs['first']:.1f})"
    memory = f"{ours['bytes'] / 1024:,.0f} ({theirs['bytes'] / 1024:,.0f})"
    return f"| `{name}` | {times} | {figures['ratio']:.2f} | {firsts} | {memory} |"


def draw(ratios, path):
    figure = Figure(figsize=(8, 5), layout="constrained")
    panel, names = figure.subplots(), sorted(ratios, key=ratios.get, reverse=True)
    panel.bar_label(panel.barh(names, [ratios[x] for x in names], color="#d55e00"), fmt=" %.2f")
    panel.axvline(1, color="black")
    mean = geometric_mean(ratios.values())
    panel.axvline(mean, color="black", linestyle=":", zorder=0)
    panel.set(xlabel=f"vkrun's time over IREE's; the dotted line is the geometric mean, {mean:.2f}")
    panel.margins(y=0.01)
    figure.savefig(path, dpi=80)


def main():
    results = json.loads(Path(sys.argv[1]).read_text())
    ratios = {name: figures["ratio"] for name, figures in results.items()}
    last = f"| Geometric mean | | | **{geometric_mean(ratios.values()):.2f}** | | |"
    rows = HEAD, "|---|--:|--:|--:|--:|--:|", *(row(*each) for each in results.items()), last
    table = "\n".join(["<!-- models -->\n", *rows, "\n<!-- end -->"])
    page = re.sub(r"<!-- models -->.*?<!-- end -->", table, PAGE.read_text("utf-8"), flags=re.S)
    PAGE.write_text(page, "utf-8")
    draw(ratios, PAGE.parent / "images/models.png")


if __name__ == "__main__":
    main()
