"""The plot of time against size."""

import io
from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image

from harness.results import Row, size_name

_STYLES = {
    "C staged": ("black", "--"),
    "C polling an event": ("black", "-."),
    "C imported": ("black", ":"),
    "vulkan": ("#d55e00", "-"),
    "kompute": ("#e69f00", "-"),
    "mgpu": ("#cc79a7", "-"),
    "kp plain": ("#999999", "-."),
    "kp best": ("#009e73", "-."),
    "wgpu-py": ("#0072b2", "-."),
    "SlangPy": ("#56b4e9", "-."),
}
_TIMES = {1e-5: "10 µs", 1e-4: "100 µs", 1e-3: "1 ms", 1e-2: "10 ms", 0.1: "100 ms", 1: "1 s"}


def draw(curves: Mapping[str, Mapping[int, Row]], path: Path) -> None:
    """One panel for each driver."""
    figure = Figure(figsize=(12, 4.8), layout="constrained")
    panels = figure.subplots(1, len(curves), sharey=True, squeeze=False)[0]
    legend = {}
    for panel, (label, curve) in zip(panels, curves.items(), strict=True):
        panel.set(title=label, xscale="log", yscale="log", xlabel="Size of each array")
        for name, (colour, dashes) in _STYLES.items():
            times = {s: row.spread(name).median for s, row in curve.items() if name in row.rounds}
            if times:
                style = {"color": colour, "linestyle": dashes, "zorder": 2 + (colour == "black")}
                (legend[name],) = panel.plot(list(times), list(times.values()), **style)
        sizes = [1 << power for power in range(10, 41, 5) if 1 << power <= max(curve, default=0)]
        panel.set_xticks(sizes, map(size_name, sizes))
        panel.set_yticks(list(_TIMES), _TIMES.values())
        panel.minorticks_off()
        panel.grid(color="#e5e5e5")
    panels[0].set_ylabel("c = a + b, host arrays in and out")
    names = [name for name in _STYLES if name in legend]
    lines = [legend[name] for name in names]
    figure.legend(lines, names, loc="outside lower center", ncols=len(names), frameon=False)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=100)
    Image.open(image).convert("RGB").quantize(128, Image.Quantize.FASTOCTREE).save(
        path, optimize=True
    )
