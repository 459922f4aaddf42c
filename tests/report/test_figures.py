import base64
import io
import re
import warnings
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from matplotlib.text import Text
from PIL import Image

from latentcert.checks.exhibits import Dots, Grid, Lines, Series
from latentcert.errors import plain
from latentcert.report.figures.layout import draw_figure, figure_svg, panel_svgs
from latentcert.report.figures.style import BLUE, series_styles, width_of, wrap
from tests.report import samples

XLINK = "{http://www.w3.org/1999/xlink}href"


def drawn(*panels):
    return ElementTree.fromstring(figure_svg("Title", panel_svgs(samples.figure(*panels))))


def place(node):
    return float(node.get("x")), float(node.get("y"))


def label_at(svg, text):
    (node,) = [node for node in svg.findall(".//{*}text") if node.text == text]
    x, baseline = place(node)
    return x, baseline - 3.3


def markers(svg):
    return [place(node) for node in svg.findall(".//{*}g[@clip-path]/{*}use") if BLUE in node.get("style")]


def test_a_dot_lies_level_with_its_category_and_above_its_tick():
    series = [Series(name="", values=[1, None, 0])]
    svg = drawn(Dots(axis="Error", categories=["a", "b", "c"], series=series))
    expected = [(label_at(svg, tick)[0], label_at(svg, name)[1]) for name, tick in [("a", "1"), ("c", "0")]]
    assert markers(svg) == [pytest.approx(point, abs=0.5) for point in expected]


def test_a_curve_passes_through_its_ticks_and_keeps_a_zero_on_a_log_axis():
    series = [Series(name="", x=[20, 40, 60], values=[0.1, 0.001, 0])]
    svg = drawn(Lines(x_axis="Rows", axis="Error", series=series, log=True))
    ticks = [("20", "0.1"), ("40", "0.001"), ("60", "0")]
    assert markers(svg) == [pytest.approx((label_at(svg, x)[0], label_at(svg, y)[1]), abs=0.5) for x, y in ticks]


def test_a_grid_cell_is_coloured_at_its_own_row_and_column():
    values = [[None, 0], [None, None]]
    svg = drawn(Grid(rows=["r0", "r1"], columns=["c0", "c1"], values=values, legend=["yes"]))
    (cell,) = [node for node in svg.findall(".//{*}path[@clip-path]") if "#0072b2" in node.get("style")]
    corners = [float(part) for part in re.findall(r"[\d.]+", cell.get("d"))][:8]
    centre = sum(corners[::2]) / 4, sum(corners[1::2]) / 4
    assert centre == pytest.approx((label_at(svg, "c1")[0], label_at(svg, "r0")[1]), abs=0.5)


def test_a_large_grid_is_one_pixel_a_cell_with_its_first_row_on_top():
    names = [str(index) for index in range(120)]
    values = [[1.0] * 120] + [[None] * 120] * 119
    (node,) = drawn(Grid(rows=names, columns=names, values=values)).findall(".//{*}image")
    image = Image.open(io.BytesIO(base64.b64decode(node.get(XLINK).partition(",")[2])))
    downward = float(re.findall(r"-?[\d.]+", node.get("transform"))[3]) > 0
    assert image.size == (120, 120)
    assert image.getbbox() == ((0, 0, 120, 1) if downward else (0, 119, 120, 120))


def test_awkward_names_are_written_as_they_are():
    for panel in samples.awkward()[1].exhibits[0].panels:
        written = {node.text for node in drawn(panel).findall(".//{*}text")}
        assert written >= set(map(plain, samples.AWKWARD))


def test_the_users_matplotlib_settings_neither_apply_nor_change():
    figure = samples.dossier().exhibits[0]
    usual = panel_svgs(figure)
    with matplotlib.rc_context({"text.usetex": True, "figure.facecolor": "black", "svg.fonttype": "path"}):
        assert panel_svgs(figure) == usual
        assert matplotlib.rcParams["svg.fonttype"] == "path"


def test_twelve_series_differ_without_colour():
    series = [Series(name="", values=[], role=role) for role in ["truth", "control", *["subject"] * 10]]
    truth, control, *_ = styles = series_styles(series, joined=True)
    assert len({style["marker"] for style in styles}) == 12
    assert (truth["color"], control["markerfacecolor"]) == ("#000000", "white")


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize(
    "values",
    [
        [0],
        [5],
        [-2, -2],
        [0.4, 0.41],
        [1e6, 1e6 + 0.002],
        [3e-31, 8e-31],
        [-1, 0, 1e-16, 40],
        [1, 1e300],
        [0, 1e-300, 1e200],
    ],
)
def test_every_value_is_on_the_axis_and_every_tick_says_where_it_is(values, log):
    panel = Dots(axis="Value", categories=["a"] * len(values), series=[Series(name="", values=values)], log=log)
    (axes,) = draw_figure([panel]).axes

    def along(numbers):
        return axes.transLimits.transform(axes.transScale.transform([(each, 0) for each in numbers]))[:, 0]

    assert all(0 < place < 1 for place in along(values))
    low, high = axes.get_xlim()
    ticks = [tick for tick in axes.get_xticks() if low <= tick <= high]
    labels = axes.xaxis.get_major_formatter().format_ticks(ticks)
    assert len(set(labels)) == len(labels) >= 2
    np.testing.assert_allclose(along(map(float, labels)), along(ticks), rtol=0, atol=1 / 500)


def test_a_users_figure_keeps_names_as_text_and_whole_under_their_own_settings():
    panels = samples.awkward()[1].exhibits[0].panels
    figure = draw_figure(panels)
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(io.BytesIO(), format="png")
        extent = figure.get_tightbbox()
    assert {text.get_text() for text in figure.findobj(Text)} >= set(map(plain, samples.AWKWARD))
    assert figure.bbox_inches.contains(*extent.min) and figure.bbox_inches.contains(*extent.max)


def test_a_long_name_is_cut_in_the_middle():
    lines = wrap("pour the second beaker into the third and stir it well, variant 17", 110, 2).splitlines()
    assert len(lines) == 2 and max(map(width_of, lines)) <= 110
    assert lines[0].startswith("pour") and lines[1].endswith("variant 17")
