"""The figures that `--plot` draws. matplotlib is optional, and is imported only when a plot is wanted."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from codecjar._backports import ceil_div
from codecjar._libraries import import_library
from codecjar.errors import ConfigError
from codecjar.spec import Array, Shape
from codecjar.tools.compare.results import Comparison
from codecjar.tools.formatting import escape_unprintable
from codecjar.tools.suggest.search import Suggestion

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_ERROR_MAPS = 12
_MAX_COLUMNS = 3

_BLUE = "#2a6f97"
_ORANGE = "#e07a1f"
_GREY = "#d9d9d9"
_RED = "#e6001a"


def check_plot_path(path: str) -> None:
    """Raise now if a figure could not be saved at `path`, and not after all the work has been done."""
    import_library("matplotlib>=3.8", "plot")
    extensions = import_library("matplotlib.backend_bases").FigureCanvasBase.get_supported_filetypes()
    if os.path.splitext(path)[1][1:].lower() not in extensions:
        raise ConfigError(f"cannot draw {path}: its name must end in .png, .svg, .pdf or the like")
    if not os.path.isdir(os.path.dirname(os.path.abspath(path))):
        raise ConfigError(f"cannot draw {path}: its folder does not exist")


def _new_figure(width: float, height: float) -> "Figure":
    """Return a figure of this size in inches. It bypasses pyplot, and so needs no display."""
    figure_class: type[Figure] = import_library("matplotlib.figure").Figure
    return figure_class(figsize=(width, height), layout="constrained", dpi=120)


def draw_suggestions(entries: Sequence[tuple[str, Suggestion]], path: str) -> None:
    """Plot size against decoding speed for `(label, suggestion)` pairs, and save the figure at `path`.

    Each point shows a number, and the legend gives the label for that number.
    """
    figure = _new_figure(width=11, height=max(4.8, 1 + 0.22 * len(entries)))  # tall enough for the legend
    axes = figure.subplots()
    for number, (label, entry) in enumerate(entries, 1):
        speed = entry.decode_speed or math.nan  # a logarithmic axis has no zero
        percent_of_size = 100 / entry.ratio
        axes.scatter(
            speed,
            percent_of_size,
            s=170,
            color=_ORANGE if entry.error else _BLUE,
            edgecolor="white",
            label=f"{number}. {escape_unprintable(label)}",
            zorder=2 + number,
        )
        axes.annotate(
            str(number),
            (speed, percent_of_size),
            ha="center",
            va="center",
            color="white",
            fontsize=8,
            zorder=2.5 + number,  # above its own point, and below the next
        )
    axes.set(
        xscale="log",
        yscale="log",
        xlabel="Decoding speed, MB/s on one thread",
        ylabel="Stored size, % of memory",
    )
    axes.set_title("Lower and further right is better. Orange is lossy, blue is exact", fontsize=10)
    ticker = import_library("matplotlib.ticker")
    for axis, tick_multiples in (axes.xaxis, (1, 2, 5)), (axes.yaxis, (1, 1.5, 2, 3, 5, 7)):
        axis.set_major_locator(ticker.LogLocator(subs=tick_multiples))
        axis.set_major_formatter(ticker.FormatStrFormatter("%g"))
        axis.set_minor_formatter(ticker.NullFormatter())
    axes.margins(0.08)
    axes.grid(alpha=0.25)
    legend = figure.legend(loc="outside right upper", fontsize=8, markerscale=0.5, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # a dollar sign in a name must not start a formula
    figure.savefig(path)


def draw_errors(comparison: Comparison, error_maps: Mapping[str, tuple[Array, Shape]], path: str) -> None:
    """Draw where the compared arrays differ, with one panel for each array, and save the figure at `path`.

    Args:
        comparison: The result of the comparison.
        error_maps: By path, each array's error map and shape. A map is a reduced image of the array's last
            two axes, with the largest error along all other axes. NaN means missing on both sides, and
            infinity means missing on one side or not comparable.
        path: The file to write.
    """
    arrays = comparison.arrays
    images = {name: image for name, (image, _) in error_maps.items()}
    differing = [name for name in images if arrays[name].changed or arrays[name].masks_changed]
    if differing:  # arrays beyond their bound come first, and then 2-d maps before 1-d maps
        names = sorted(differing, key=lambda name: (arrays[name].ok, -images[name].ndim))[:_MAX_ERROR_MAPS]
    else:  # draw only the largest map
        names = sorted(images, key=lambda name: -images[name].size)[:1]

    columns = min(len(names), _MAX_COLUMNS) or 1
    rows = ceil_div(len(names), columns) or 1
    figure = _new_figure(width=5.2 * columns + 1, height=3.7 * rows + 0.5)
    for number, name in enumerate(names, 1):
        difference = arrays[name]
        image, shape = error_maps[name]
        axes = figure.add_subplot(rows, columns, number)
        if image.ndim == 1:
            _draw_error_line(axes, image, shape)
        else:
            _draw_error_image(figure, axes, image, shape, difference.max_error)
        label = escape_unprintable(name) or "the array"
        title = f"{label}: up to {difference.max_error:.3g}, allowed {difference.bound:.3g}"
        if difference.masks_changed:
            title += f"; {difference.masks_changed:,} masks changed"
        axes.set_title(title, fontsize=10, parse_math=False)

    if differing:
        caption = "Grey is missing on both sides. Red is missing on one side, or not comparable"
    else:
        caption = "No value differs"
    if len(differing) > len(names):
        caption += f". {len(differing) - len(names)} more arrays differ"
    figure.supxlabel(caption, fontsize=9)
    figure.savefig(path)


def _draw_error_line(axes: "Axes", errors: Array, shape: Shape) -> None:
    """Draw a 1-d error map as a line, with a red bar at each infinite error."""
    is_infinite = np.isinf(errors)
    indices = np.arange(len(errors)) * ceil_div(shape[-1], len(errors))
    marker = "." if len(indices) < 50 else None
    axes.plot(indices, np.where(is_infinite, np.nan, errors), color=_BLUE, marker=marker)
    axes.vlines(indices[is_infinite], 0, 1, color=_RED, transform=axes.get_xaxis_transform())
    axes.set(xlabel="index", ylabel="error", ylim=(0, None))


def _draw_error_image(figure: "Figure", axes: "Axes", errors: Array, shape: Shape, max_error: float) -> None:
    """Draw a 2-d error map as an image in the array's own indices, with a red dot at each infinite error."""
    is_infinite = np.isinf(errors)
    finite_errors = np.where(is_infinite, np.nan, errors)
    colormap = import_library("matplotlib").colormaps["viridis"].with_extremes(bad=_GREY)
    max_finite = max_error if max_error < math.inf else np.fmax.reduce(finite_errors, axis=None, initial=0)
    height, width = shape[-2:]
    image = axes.imshow(
        finite_errors,
        colormap,
        vmin=0,
        vmax=max_finite or 1,
        aspect="auto",
        interpolation="nearest",
        extent=(-0.5, width - 0.5, height - 0.5, -0.5),  # so that whole numbers are the centres of elements
    )
    rows, columns = np.nonzero(is_infinite)
    pixel_height, pixel_width = height / errors.shape[0], width / errors.shape[1]
    axes.scatter(
        (columns + 0.5) * pixel_width - 0.5, (rows + 0.5) * pixel_height - 0.5, s=9, marker="s", color=_RED
    )
    axes.set(xlabel=f"index on axis {len(shape) - 1}", ylabel=f"index on axis {len(shape) - 2}")
    label = "largest error along the other axes" if len(shape) > 2 else "largest error"
    figure.colorbar(image, ax=axes, label=label)
