import sys
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest

from aac_datasets.base.errors import UsageError
from aac_datasets.training.plots import Line, plot_curves, plot_histogram, render_svg, save_figure


def get_texts(figure):
    svg = ElementTree.fromstring(render_svg(figure))
    return [element.text for element in svg.iter("{http://www.w3.org/2000/svg}text")]


def test_plot_curves_escapes_labels():
    labels = ["_hidden", r"$\frac{$ and $", "</text><script>", "犬"]
    lines = [Line(label, [1, 2], [0.5, np.nan]) for label in labels]
    figure = plot_curves(lines, x_label="$x^$", y_label="a & b", title="<b>", marks={"kept": 2})
    assert {*labels, "$x^$", "a & b", "<b>", "kept"} <= set(get_texts(figure))


def test_render_svg_is_deterministic_and_keeps_rc_params(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    before = dict(dict.items(matplotlib.rcParams))
    first, second = (
        render_svg(plot_histogram([1, 2, 2], x_label="x", y_label="y")) for _ in range(2)
    )
    assert first == second
    assert dict(dict.items(matplotlib.rcParams)) == before


@pytest.mark.parametrize(
    ("values", "scale"),
    [
        ([], "linear"),
        ([10.0] * 3, "linear"),
        ([2.5] * 3, "linear"),
        ([0, 0, 0, 7], "linear"),
        (range(1000), "linear"),
        ([0, 1.5, 2.5, 3, 3600, np.nan], "log"),
    ],
)
def test_plot_histogram_counts_every_value(values, scale):
    (axes,) = plot_histogram(values, x_label="x", y_label="y").axes
    assert sum(bar.get_height() for bar in axes.patches) == np.isfinite(values).sum()
    assert axes.get_xscale() == scale


def test_save_figure_takes_format_from_suffix(tmp_path):
    figure = plot_curves([Line("loss", [1], [2])], x_label="epoch", y_label="loss")
    save_figure(figure, tmp_path / "plots/loss.PNG")
    assert (tmp_path / "plots/loss.PNG").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(UsageError, match="image format 'txt'"):
        save_figure(figure, tmp_path / "loss.txt")
