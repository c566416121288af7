"""Line plots and histograms, as SVG text or as a file, without pyplot's global state."""

import io
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter
from numpy.typing import ArrayLike

from aac_datasets.base.errors import validate_choice
from aac_datasets.base.files import write_atomically

# Medium lightness, for contrast on both light and dark backgrounds.
_COLORS = ("#3b82d6", "#e07b27", "#2fa386", "#c8619f", "#8f7be0", "#b39b1e", "#d9534f", "#7f8c99")
_AXIS_COLOR = "#8a94a0"
_DEFAULT_SIZE = (4.8, 2.7)  # inches
_BIN_COUNT = 40
_MAX_MARKER_COUNT = 30
_PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # a label may contain "$"
_NUMBER_FORMATTER = FuncFormatter(lambda value, _: f"{round(value, 10) + 0:,.10g}")


@dataclass(frozen=True)
class Line:
    label: str
    x: ArrayLike
    y: ArrayLike  # NaN leaves a gap


def plot_curves(
    lines: Sequence[Line],
    *,
    x_label: str,
    y_label: str,
    title: str = "",
    marks: Mapping[str, float] | None = None,
    y_range: tuple[float, float] | None = None,
    size: tuple[float, float] = _DEFAULT_SIZE,
) -> Figure:
    """Plot `lines` on one pair of axes, with a legend if there are several labels.

    Args:
        lines: The curves. Colors repeat after eight.
        x_label: Label of the x axis.
        y_label: Label of the y axis.
        title: Shown above the axes.
        marks: The x positions of dashed vertical lines by label, such as the best epoch.
        y_range: Limits of the y axis. By default they fit the data.
        size: Width and height in inches.
    """
    figure, axes = _create_figure(x_label, y_label, title, size)
    legend_labels = {}
    for line, color in zip(lines, cycle(_COLORS)):
        marker = "o" if np.size(line.x) <= _MAX_MARKER_COUNT else ""
        (curve,) = axes.plot(line.x, line.y, color=color, linewidth=1.4, marker=marker, ms=3)
        legend_labels[curve] = line.label
    for label, x in (marks or {}).items():
        legend_labels[axes.axvline(x, color=_AXIS_COLOR, linestyle="--", linewidth=1)] = label
    if all((np.mod(line.x, 1) == 0).all() for line in lines):  # such as epochs
        axes.xaxis.set_major_locator(_create_integer_locator())
    if y_range:
        axes.set_ylim(y_range)
    if len(legend_labels) > 1:
        column_width = 0.7 + 0.08 * max(map(len, legend_labels.values()))  # estimated, in inches
        column_count = max(1, int(size[0] / column_width))
        legend = figure.legend(
            list(legend_labels),
            [""] * len(legend_labels),
            loc="outside lower center",
            ncols=column_count,
            frameon=False,
        )
        # Set afterwards, because `legend` omits labels that start with "_".
        for text, label in zip(legend.get_texts(), legend_labels.values(), strict=True):
            text.set(text=label, **_PLAIN_TEXT)
    return figure


def plot_histogram(
    values: ArrayLike,
    *,
    x_label: str,
    y_label: str,
    title: str = "",
    size: tuple[float, float] = _DEFAULT_SIZE,
) -> Figure:
    """Plot a histogram of the finite `values`, on a logarithmic x axis if they have a long tail.

    The other parameters are those of `plot_curves`.
    """
    data = np.asarray(values, dtype=np.float64)
    data = data[np.isfinite(data)]
    figure, axes = _create_figure(x_label, y_label, title, size)
    axes.yaxis.set_major_locator(_create_integer_locator())
    if not len(data):
        return figure
    low, median, high = data.min(), np.median(data), data.max()
    if low >= 0 and median > 0 and high > 20 * median:
        low = data[data > 0].min()
        data, edges = np.maximum(data, low), np.geomspace(low, high, _BIN_COUNT + 1)
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3) if high < 1000 * low else (1,)))
        axes.xaxis.set_major_formatter(_NUMBER_FORMATTER)
        axes.xaxis.set_minor_formatter(NullFormatter())
    elif (data % 1 == 0).all():  # every bin covers the same number of integers
        step = (high - low) // (2 * _BIN_COUNT) + 1
        edges = np.arange(low - 0.5 - step, high + 2 * step, step)
        axes.xaxis.set_major_locator(_create_integer_locator())
    else:
        edges = np.histogram_bin_edges(data, _BIN_COUNT)
    counts, _ = np.histogram(data, edges)
    widths = np.diff(edges) * 0.88
    axes.bar(edges[:-1] + 0.07 * widths, counts, widths, align="edge", color=_COLORS[0])
    return figure


def render_svg(figure: Figure) -> str:
    """Return a transparent `<svg>` element, whose labels are escaped text rather than paths."""
    buffer = io.StringIO()
    rc_params: Any = {"svg.fonttype": "none", "svg.hashsalt": "aac_datasets"}
    empty_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    with matplotlib.rc_context(rc_params), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser has its own fonts
        figure.savefig(buffer, format="svg", transparent=True, metadata=empty_metadata)
    text = buffer.getvalue()
    # Group ids repeat in every figure, and must be unique in a page.
    return re.sub(r'<g id="[^"]*"', "<g", text[text.index("<svg") :])


def save_figure(figure: Figure, path: Path) -> None:
    """Write `figure` in the format given by the suffix of `path`, such as .svg, .png or .pdf."""
    suffix = path.suffix.lower().removeprefix(".")
    validate_choice("image format", suffix, figure.canvas.get_supported_filetypes())
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format=suffix, dpi=150, facecolor="white")


def _create_integer_locator() -> MaxNLocator:
    return MaxNLocator("auto", integer=True, min_n_ticks=1, steps=(1, 2, 5, 10))


def _create_figure(
    x_label: str, y_label: str, title: str, size: tuple[float, float]
) -> tuple[Figure, Axes]:
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots()
    axes.set_xlabel(x_label, **_PLAIN_TEXT)
    axes.set_ylabel(y_label, **_PLAIN_TEXT)
    axes.set_title(title, loc="left", **_PLAIN_TEXT)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(_AXIS_COLOR)
    axes.tick_params(color=_AXIS_COLOR, which="both", left=False)
    axes.grid(axis="y", color=_AXIS_COLOR, alpha=0.3, linewidth=0.6)
    axes.set_axisbelow(True)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(_NUMBER_FORMATTER)
    return figure, axes
