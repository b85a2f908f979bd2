"""The pictures that `--plot` draws."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from codecjar._libraries import import_library
from codecjar.errors import ConfigError
from codecjar.spec import Array
from codecjar.tools.compare.api import Comparison
from codecjar.tools.formatting import escape_unprintable
from codecjar.tools.suggest.search import Suggestion

_MOST_MAPS = 12
_LOSSLESS, _LOSSY, _MISSING, _CHANGED = "#2a6f97", "#e07a1f", "#d9d9d9", "#e6001a"


def check_plot_path(path: str) -> None:
    """Refuse, before the work is done, a picture that could not be saved."""
    import_library("matplotlib>=3.8", "plot")
    kinds = import_library("matplotlib.backend_bases").FigureCanvasBase.get_supported_filetypes()
    if os.path.splitext(path)[1][1:].lower() not in kinds:
        raise ConfigError(f"cannot draw {path}: its name must end in .png, .svg, .pdf or the like")
    if not os.path.isdir(os.path.dirname(os.path.abspath(path))):
        raise ConfigError(f"cannot draw {path}: its folder does not exist")


def _figure(width: float, height: float) -> Any:
    return import_library("matplotlib.figure").Figure(figsize=(width, height), layout="constrained", dpi=120)


def draw_suggestions(entries: Sequence[tuple[str, Suggestion]], path: str) -> None:
    """Draw size against decoding speed. Each point has a number, and its label stands in the legend."""
    figure = _figure(11, max(4.8, 1 + 0.22 * len(entries)))
    axes = figure.subplots()
    for number, (label, entry) in enumerate(entries, 1):
        place, colour = (
            (entry.decode_speed or math.nan, 100 / entry.ratio),
            _LOSSY if entry.error else _LOSSLESS,
        )
        axes.scatter(
            *place,
            s=170,
            color=colour,
            edgecolor="white",
            label=f"{number}. {escape_unprintable(label)}",
            zorder=2 + number,
        )
        axes.annotate(number, place, ha="center", va="center", color="white", fontsize=8, zorder=2.5 + number)
    axes.set(
        xscale="log",
        yscale="log",
        xlabel="Decoding speed, MB/s on one thread",
        ylabel="Stored size, % of memory",
    )
    axes.set_title("Lower and further right is better. Orange is lossy, blue is exact", fontsize=10)
    ticker = import_library("matplotlib.ticker")
    for axis, steps in (axes.xaxis, (1, 2, 5)), (axes.yaxis, (1, 1.5, 2, 3, 5, 7)):
        axis.set_major_locator(ticker.LogLocator(subs=steps))
        axis.set_major_formatter(ticker.FormatStrFormatter("%g"))
        axis.set_minor_formatter(ticker.NullFormatter())
    axes.margins(0.08)
    axes.grid(alpha=0.25)
    legend = figure.legend(loc="outside right upper", fontsize=8, markerscale=0.5, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.savefig(path)


def draw_errors(comparison: Comparison, maps: Mapping[str, tuple[Array, Any]], path: str) -> None:
    """Draw the largest error along all axes but the last two, for the arrays that differ most."""
    arrays = comparison.arrays
    differing = [name for name in maps if arrays[name].changed or arrays[name].masks_changed]
    names = sorted(differing, key=lambda name: (arrays[name].ok, -maps[name][0].ndim))[:_MOST_MAPS]
    names = names or sorted(maps, key=lambda name: -maps[name][0].size)[:1]
    columns = min(len(names), 3) or 1
    rows = -(-len(names) // columns) or 1
    figure = _figure(5.2 * columns + 1, 3.7 * rows + 0.5)
    for number, name in enumerate(names, 1):
        found, axes = arrays[name], figure.add_subplot(rows, columns, number)
        _draw_map(figure, axes, *maps[name], found.max_error)
        title = f"{escape_unprintable(name) or 'the array'}: up to {found.max_error:.3g}, allowed {found.bound:.3g}"
        axes.set_title(
            title + f"; {found.masks_changed:,} masks changed" * bool(found.masks_changed),
            fontsize=10,
            parse_math=False,
        )
    note = "Grey is missing on both sides. Red is missing on one side, or not comparable"
    more = f". {len(differing) - len(names)} more arrays differ" * (len(differing) > len(names))
    figure.supxlabel((note if differing else "No value differs") + more, fontsize=9)
    figure.savefig(path)


def _draw_map(figure: Any, axes: Any, picture: Array, shape: tuple[int, ...], largest: float) -> None:
    finite = np.where(np.isinf(picture), np.nan, picture)
    if picture.ndim == 1:
        index = np.arange(len(picture)) * -(-shape[-1] // len(picture))
        axes.plot(index, finite, color=_LOSSLESS, marker="." if len(index) < 50 else None)
        axes.vlines(index[np.isinf(picture)], 0, 1, color=_CHANGED, transform=axes.get_xaxis_transform())
        axes.set(xlabel="index", ylabel="error", ylim=(0, None))
        return
    colours = import_library("matplotlib").colormaps["viridis"].with_extremes(bad=_MISSING)
    top = (largest if largest < math.inf else np.fmax.reduce(finite, axis=None, initial=0)) or 1
    extent = -0.5, shape[-1] - 0.5, shape[-2] - 0.5, -0.5
    image = axes.imshow(
        finite, colours, vmin=0, vmax=top, aspect="auto", interpolation="nearest", extent=extent
    )
    rows, columns = np.nonzero(np.isinf(picture))
    steps = shape[-2] / picture.shape[0], shape[-1] / picture.shape[1]
    axes.scatter(
        (columns + 0.5) * steps[1] - 0.5, (rows + 0.5) * steps[0] - 0.5, s=9, marker="s", color=_CHANGED
    )
    axes.set(xlabel=f"index on axis {len(shape) - 1}", ylabel=f"index on axis {len(shape) - 2}")
    figure.colorbar(image, ax=axes, label="largest error" + " along the other axes" * (len(shape) > 2))
