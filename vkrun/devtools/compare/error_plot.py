"""Error maps, for `vkrun diff --plot`."""

import importlib.util
import io

import numpy as np

from vkrun.base import files
from vkrun.base.errors import UnsupportedError
from vkrun.values.dtypes import Array

_MAX_MAPS = 6


def require() -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise UnsupportedError("--plot needs matplotlib: pip install matplotlib")


def draw(path: str, pairs: dict[str, tuple[Array, Array]]) -> None:
    """Save a plot of each pair's absolute error, worst first. Red is a lone NaN or infinity."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    errors = {title: _errors(*pair) for title, pair in pairs.items()}
    titles = sorted(errors, key=lambda title: -errors[title].max())[:_MAX_MAPS]
    figure = Figure(figsize=(7, 4.5 * len(titles)), layout="constrained")
    colours = colormaps["viridis"].with_extremes(bad="red")
    for row, title in enumerate(titles, 1):
        axes = figure.add_subplot(len(titles), 1, row)
        image = axes.imshow(errors[title], colours, vmin=0, aspect="auto", interpolation="nearest")
        axes.set_title(title, fontsize=9, parse_math=False)
        axes.set(xlabel="column", ylabel="row")
        figure.colorbar(image, label="absolute error")
    stream = io.BytesIO()
    figure.savefig(stream, format="png")
    files.write_atomically(path, stream.getbuffer())


def _errors(actual: Array, expected: Array) -> Array:
    a, b = (array.astype(np.float64).reshape(-1, array.shape[-1]) for array in (actual, expected))
    with np.errstate(all="ignore"):
        same = (a == b) | (np.isnan(a) & np.isnan(b))
        return np.where(same, 0, np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf))
