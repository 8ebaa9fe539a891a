"""Figures, with no window and no global state. A label is never read as markup.

Each kind of figure is a function of its data and then the `Plot` to draw on.
"""

import io
import math
import textwrap
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import cycle
from typing import Literal, NamedTuple
from warnings import catch_warnings

import numpy as np
from matplotlib import rc_context, ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis as Ruler
from matplotlib.figure import Figure as Canvas

from eval.analysis.stats import Estimate
from eval.methods import BASELINE, CONSTANT, COT

_LEGEND_CHARACTERS_AN_INCH = 4.5  # in each of two columns
_LEGEND_ROW = 0.19  # inches
_WIDTH = 5.6  # inches
_COLUMN_WIDTH = 4.0  # inches, so that in a column of a paper the text is still about 8 points
_STYLE = {
    "pdf.fonttype": 42,  # TrueType, as publishers ask
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8ebee",
}
_GREY = "#6b7480"
_RESERVED = {
    BASELINE: (_GREY, "s"),
    "none": (_GREY, "s"),
    COT: ("#0072b2", "D"),
    CONSTANT: ("#000000", "x"),
}
_COLOURS = "#d55e00 #009e73 #cc79a7 #e69f00 #56b4e9 #7b3294 #8c510a #999933 #332288 #aa0033".split()
_MARKERS = "o^vP*<>"

Palette = Mapping[str, tuple[str, str]]  # a label's colour and marker
Series = Mapping[str, Sequence[tuple[float, Estimate | None]]]  # None where there is no data
Spans = Sequence[tuple[int, int]]


class Axis(NamedTuple):
    label: str
    scale: Literal["linear", "log", "share", "error"] = "linear"


class Plot(NamedTuple):
    canvas: Canvas
    axes: Axes
    palette: Palette


def new_palette() -> Palette:
    """A palette for one report. A label takes the next colour when it is first drawn."""
    unused = zip(cycle(_COLOURS), cycle(_MARKERS))
    return defaultdict(partial(next, unused), _RESERVED)


def drawn(draw: Callable[[Plot], None], palette: Palette) -> Canvas:
    """A canvas with what `draw` draws, and a legend below it."""
    with rc_context(_STYLE):  # type: ignore[arg-type]
        canvas = Canvas(figsize=(_WIDTH, 3.6), layout="constrained")
        axes = canvas.subplots()
        draw(Plot(canvas, axes, palette))
        handles, labels = axes.get_legend_handles_labels()
        if labels:
            fits_twice = max(map(len, labels)) <= _LEGEND_CHARACTERS_AN_INCH * canvas.get_figwidth()
            columns = 2 if fits_twice else 1
            names = list(map(_wrapped, labels))
            canvas.legend(handles, names, loc="outside lower center", ncols=columns, frameon=False)
            rows = math.ceil(sum(name.count("\n") + 1 for name in names) / columns)
            canvas.set_figheight(canvas.get_figheight() + _LEGEND_ROW * rows)
    return canvas


def as_png_and_pdf(canvas: Canvas, title: str) -> tuple[bytes, bytes]:
    """The figure as a PNG and a PDF. Neither is dated, so the same figure gives the same bytes."""
    png, pdf = io.BytesIO(), io.BytesIO()
    width = canvas.get_figwidth()
    with rc_context(_STYLE), catch_warnings(action="ignore", category=UserWarning):  # type: ignore[arg-type]
        canvas.suptitle(textwrap.fill(title, int(12.5 * width), max_lines=3), size="medium")
        canvas.savefig(png, format="png", dpi=900 / width, metadata={"Software": None})
        canvas.set_layout_engine("none")  # it has been laid out, and that is slow
        canvas.savefig(pdf, format="pdf", metadata={"Creator": "jaxloop", "CreationDate": None})
    return png.getvalue(), pdf.getvalue()


def trend(series: Series, levels: Mapping[str, float], x: Axis, y: Axis, plot: Plot) -> None:
    """A figure for a paper's column: lines in their bands, lone points with bars, and levels."""
    canvas, axes, palette = plot
    canvas.set_size_inches(_COLUMN_WIDTH, 2.9)
    for label, points in series.items():
        colour, marker = palette[label]
        positions, values, lows, highs = _columns(points)
        style = "-" if len(points) > 1 else ""
        axes.plot(positions, values, ls=style, c=colour, marker=marker, ms=4.5, label=label)
        if len(points) > 1:
            axes.fill_between(positions, lows, highs, color=colour, alpha=0.15, lw=0)
        else:
            axes.vlines(positions, lows, highs, color=colour, alpha=0.45)
    for label, level in levels.items():
        style = ":" if label == CONSTANT else "--"
        axes.axhline(level, c=palette[label][0], ls=style, lw=1.1, label=label)
    _label(axes, axes.xaxis, x, _x_values(series))
    _label(axes, axes.yaxis, y, _y_values(series))


def curves(
    series: Series, x: Axis, y: Axis, plot: Plot, joined: bool = True, like: Mapping[str, str] = {}
) -> None:
    """Estimates with their intervals. A series that is `like` another has its look, but dashed."""
    _, axes, palette = plot
    xs = sorted(set(_x_values(series)))
    for index, (label, points) in enumerate(series.items()):
        colour, marker = palette[like.get(label, label)]
        positions, values, lows, highs = _columns(points)
        style = ""
        if joined:
            style = "--" if label in like else ":" if label == CONSTANT else "-"
            positions += (index / len(series) - 0.5) * 0.06 * np.ptp(xs)  # so no bar hides another
        face = "none" if label in like else colour
        axes.plot(positions, values, ls=style, c=colour, marker=marker, mfc=face, ms=5, label=label)
        axes.vlines(positions, lows, highs, color=colour, alpha=0.45)
    _label(axes, axes.xaxis, x, xs)
    _label(axes, axes.yaxis, y, _y_values(series))


def intervals(estimates: Mapping[str, Estimate], x: Axis, plot: Plot) -> None:
    """A line for each label, with its estimate and interval."""
    canvas, axes, palette = plot
    canvas.set_figheight(1 + 0.35 * len(estimates))
    for row, (label, (value, low, high)) in enumerate(estimates.items()):
        colour, marker = palette[label]
        axes.plot(value, row, c=colour, marker=marker)
        if low is not None and high is not None:
            axes.hlines(row, low, high, color=colour, alpha=0.45)
    axes.set_yticks(range(len(estimates)), list(map(_wrapped, estimates)))
    axes.set_ylim(len(estimates) - 0.5, -0.5)
    _label(axes, axes.xaxis, x, [estimate.value for estimate in estimates.values()])


def against_truth(pairs: Mapping[str, Sequence[tuple[float, float]]], plot: Plot) -> None:
    """A scatter of answers against their truths, with the line on which they are equal."""
    _, axes, palette = plot
    for label, points in pairs.items():
        colour, marker = palette[label]
        x, y = zip(*set(points), strict=True)
        axes.scatter(x, y, 22, facecolors="none", edgecolors=colour, marker=marker, label=label)
    all_points = [point for points in pairs.values() for point in points]
    truths, answers = zip(*all_points, strict=True)
    line = sorted(set(truths))
    axes.plot(line, line, ":", c="black", label="answer = truth")
    axes.set(xlabel="Truth", ylabel="Answer")
    typical = max(1, float(np.quantile(np.abs(truths), 0.75, method="lower")))
    linear_range = 10.0 ** np.ceil(np.log10(typical))
    for name, axis, values in (("x", axes.xaxis, truths), ("y", axes.yaxis, answers + truths)):
        if max(map(abs, values)) > max(10 * typical, 2 * linear_range):
            # On a linear scale, an outlier would flatten the rest.
            getattr(axes, f"set_{name}scale")("symlog", linthresh=linear_range, linscale=3)
            axis.set_label_text(f"{axis.get_label_text()} (logarithmic past {linear_range:g})")
            axis.set_major_formatter("{x:g}")


def heatmap(
    gains: Mapping[tuple[int, int], float],
    marked: Spans,
    best: Spans,
    reach: float,
    label: str,
    plot: Plot,
) -> None:
    """A cell for each span, by its first layer and its end, coloured up to `reach` either way."""
    canvas, axes, _ = plot
    canvas.set_figheight(5)
    starts, stops = zip(*gains, strict=True)
    depth = max(stops)
    cells = np.full((depth, depth + 1), np.nan)
    for span, gain in gains.items():
        cells[span] = gain
    image = axes.imshow(cells, cmap="RdBu", vmin=-reach, vmax=reach, origin="lower")
    canvas.colorbar(image, extend="both", shrink=0.8, label=label)
    if marked:
        y, x = zip(*marked, strict=True)
        size = min(20, 200 / (depth - min(starts)))
        axes.scatter(x, y, size, "black", edgecolors="white", lw=0.3, label="dropped early")
    if best:
        y, x = zip(*best, strict=True)
        axes.scatter(x, y, 130, "gold", marker="*", edgecolors="black", label="the winner")
    axes.set(xlabel="End of the span (left out)", xlim=(min(stops) - 0.5, depth + 0.5))
    axes.set(ylabel="First layer", ylim=(min(starts) - 0.5, max(starts) + 0.5))
    axes.grid(False)
    axes.locator_params(integer=True, min_n_ticks=1)


def path(label: str, layers: Sequence[int], scales: Sequence[Sequence[float]], plot: Plot) -> None:
    """The layer that each step runs. A step with other scales than 1 is coloured by their mean."""
    canvas, axes, palette = plot
    axes.plot(layers, ".-", c=palette[label][0], lw=1, label=label)
    if len(scaled := np.flatnonzero((np.array(scales) != 1).any(axis=1))):
        means = np.mean(scales, axis=1)[scaled]
        dots = axes.scatter(scaled, np.array(layers)[scaled], 45, means, zorder=3)
        canvas.colorbar(dots, shrink=0.8, label="Mean of a step's two learned scales")
    axes.set(xlabel="Step", ylabel="Layer")
    axes.locator_params(integer=True)


def cloud(
    groups: Mapping[str, Sequence[tuple[float, float]]], x: Axis, y: Axis, reach: float, plot: Plot
) -> None:
    """Points about a line at zero. Those more than `reach` below it are drawn at the edge."""
    axes = plot.axes
    looks = [("#b9c1ca", ".", 14), (_GREY, "o", 18), ("gold", "*", 130)]
    axes.axhline(0, c="black", lw=0.8)
    for (label, points), (colour, marker, size) in zip(groups.items(), looks, strict=True):
        if points:
            across, up = zip(*points, strict=True)
            axes.scatter(across, np.maximum(up, -reach), size, colour, marker=marker, label=label)
    axes.set(xlabel=x.label, ylabel=y.label)


def lines(
    series: Mapping[str, Sequence[tuple[int, float | None]]], x: Axis, y: Axis, plot: Plot
) -> None:
    """Values against steps or updates, with a gap for each None."""
    _, axes, palette = plot
    for label, points in series.items():
        positions, values = np.array(points, float).T
        axes.plot(positions, values, c=palette[label][0], lw=1.3, label=label)
    axes.set_xlabel(x.label)
    axes.locator_params("x", integer=True)
    shown = [value for points in series.values() for _, value in points if value]
    _label(axes, axes.yaxis, y, shown or [1])


def _columns(points: Sequence[tuple[float, Estimate | None]]) -> np.ndarray:
    """The positions, values, lows and highs. What is missing is NaN, where a line breaks."""
    rows = [(position, *(estimate or (None, None, None))) for position, estimate in points]
    return np.array(rows, float).T


def _x_values(series: Series) -> list[float]:
    return [x for points in series.values() for x, _ in points]


def _y_values(series: Series) -> list[float]:
    return [estimate.value for points in series.values() for _, estimate in points if estimate]


def _label(axes: Axes, ruler: Ruler, axis: Axis, values: Sequence[float]) -> None:
    """Label an axis and fit it to its values.

    It is logarithmic only if they span a wide range, as wild errors do.
    """
    name = "x" if ruler is axes.xaxis else "y"
    label = axis.label
    if axis.scale == "error" and max(values) > 30 * max(min(values), 1):
        axes.set(**{f"{name}scale": "symlog"})
        axes.set(**{f"{name}lim": (0, 3 * max(values))})
        label += " (logarithmic)"
        ruler.set_major_formatter("{x:g}")
    if axis.scale == "log" and max(values) > 8 * min(values):
        axes.set(**{f"{name}scale": "log"})
        ruler.set_major_locator(
            ticker.LogLocator(subs=(1, 2, 5) if max(values) < 60 * min(values) else (1,))
        )
        ruler.set_major_formatter("{x:g}")
        ruler.set_minor_formatter(ticker.NullFormatter())
        axes.set(**{f"{name}lim": (min(values) / 1.3, max(values) * 1.3)})
    if axis.scale == "linear" and all(float(value).is_integer() for value in values):
        ticks = sorted(set(values))
        is_spread = len(ticks) <= 8 and all(np.diff(ticks) > np.ptp(ticks) / 16)
        whole = ticker.MaxNLocator(integer=True, min_n_ticks=1)
        ruler.set_major_locator(ticker.FixedLocator(ticks) if is_spread and name == "x" else whole)
    if axis.scale == "share":
        low, high = ruler.get_view_interval()
        if high - low < 0.06 or min(values) == max(values) == 0:
            low, high = low - 0.03, high + 0.03
        axes.set(**{f"{name}lim": (max(low, -0.01), min(high, 1.01))})
        ruler.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
        ruler.set_major_formatter(lambda share, _: f"{round(100 * share, 6):g}%")
    if axis.scale == "error":
        axes.set(**{f"{name}lim": (0, None)})
    ruler.set_label_text(label)


def _wrapped(label: str) -> str:
    """A long label on up to three lines, each of which fits a column's width."""
    return textwrap.fill(label, 34, max_lines=3, placeholder="...")
