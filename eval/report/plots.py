"""Figures as PNG, with no window and no global state. A label is never read as markup."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import Literal, NamedTuple

import numpy as np
from matplotlib import rc_context, ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis as Drawn
from matplotlib.figure import Figure as Canvas

from eval.analysis.stats import Estimate
from eval.methods import BASELINE, CONSTANT, COT

_STYLE = {
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8ebee",
}
_KEPT = {
    BASELINE: ("#6b7480", "s"),
    "none": ("#6b7480", "s"),
    COT: ("#0072b2", "D"),
    CONSTANT: ("#000000", "x"),
}
_OTHERS = ("#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b3294", "#8c510a")


class Axis(NamedTuple):
    label: str
    scale: Literal["linear", "log", "share", "error"] = "linear"


Series = Mapping[str, Sequence[tuple[float, Estimate]]]
Spans = Sequence[tuple[int, int]]


@contextmanager
def drawing(png: io.BytesIO, height: float = 4.0) -> Iterator[Axes]:
    with rc_context(_STYLE):  # type: ignore[arg-type]
        canvas = Canvas(figsize=(5.6, height), layout="constrained")
        yield canvas.subplots()
        canvas.savefig(png, format="png", dpi=160, metadata={"Software": None})


def curves(
    series: Series, x: Axis, y: Axis, *, joined: bool = True, like: Mapping[str, str] = {}
) -> bytes:
    """Estimates with their intervals. A series that is `like` another has its look, but dashed."""
    png, looks = io.BytesIO(), _looks([like.get(label, label) for label in series])
    xs = sorted({at for points in series.values() for at, _ in points})
    with drawing(png, 3.6 + 0.11 * len(series)) as axes:
        for index, (label, points) in enumerate(series.items()):
            (colour, marker), published = looks[like.get(label, label)], label in like
            style = ("--" if published else ":" if label == CONSTANT else "-") if joined else ""
            aside = (index / len(series) - 0.5) * 0.06 * (xs[-1] - xs[0])  # so that bars show
            at = [each + aside * (x.scale == "linear" and joined) for each, _ in points]
            estimates = [estimate for _, estimate in points]
            face = "none" if published else colour
            values = [estimate.value for estimate in estimates]
            axes.plot(at, values, ls=style, c=colour, marker=marker, mfc=face, ms=5, label=label)
            axes.vlines(at, *_bounds(estimates), color=colour, alpha=0.45)
        if joined and len(xs) <= 12 and x.scale == "linear":
            axes.set_xticks(xs)
        _label(axes, axes.xaxis, x, xs)
        _label(axes, axes.yaxis, y, [e.value for points in series.values() for _, e in points])
        _legend(axes)
    return png.getvalue()


def intervals(estimates: Mapping[str, Estimate], x: Axis) -> bytes:
    """A line for each label, with its estimate and interval."""
    png = io.BytesIO()
    with drawing(png, 1 + 0.35 * len(estimates)) as axes:
        for row, (label, estimate) in enumerate(estimates.items()):
            colour, marker = _looks([label])[label]
            axes.plot(estimate.value, row, c=colour, marker=marker)
            axes.hlines([row], *_bounds([estimate]), color=colour, alpha=0.45)
        axes.set_yticks(range(len(estimates)), list(map(_short, estimates)))
        axes.set_ylim(len(estimates) - 0.5, -0.5)
        _label(axes, axes.xaxis, x, [estimate.value for estimate in estimates.values()])
    return png.getvalue()


def against_truth(pairs: Mapping[str, Sequence[tuple[float, float]]]) -> bytes:
    """Each truth and its answer, beside the line on which they are equal."""
    png, looks = io.BytesIO(), _looks(list(pairs))
    with drawing(png, 3.6 + 0.11 * len(pairs)) as axes:
        for label, points in pairs.items():
            colour, marker = looks[label]
            x, y = zip(*set(points), strict=True)
            axes.scatter(x, y, 22, facecolors="none", edgecolors=colour, marker=marker, label=label)
        truths, answers = zip(
            *(point for points in pairs.values() for point in points), strict=True
        )
        line = sorted(set(truths))
        axes.plot(line, line, ":", c="black", label="answer = truth")
        axes.set(xlabel="Truth", ylabel="Answer")
        if max(map(abs, answers)) > 10 * (reach := max(1, *map(abs, truths))):
            axes.set_yscale("symlog", linthresh=reach, linscale=3)
            axes.set_ylabel(f"Answer (logarithmic past {reach:g})")
            axes.yaxis.set_major_formatter("{x:g}")
        _legend(axes)
    return png.getvalue()


def heatmap(
    gains: Mapping[tuple[int, int], float], marked: Spans, best: Spans, reach: float, label: str
) -> bytes:
    """A cell for each span, by its first layer and its end, coloured up to `reach` either way."""
    png, (starts, stops) = io.BytesIO(), zip(*gains, strict=True)
    depth, size = max(stops), max(stops) - min(starts)
    cells = np.full((depth, depth + 1), np.nan)
    for span, gain in gains.items():
        cells[span] = gain
    with drawing(png, 5.2) as axes:
        image = axes.imshow(cells, cmap="RdBu", vmin=-reach, vmax=reach, origin="lower")
        axes.figure.colorbar(image, extend="both", shrink=0.8, label=label)
        if marked:
            y, x = zip(*marked, strict=True)
            dot = {"facecolors": "black", "edgecolors": "white", "linewidths": 0.3}
            axes.scatter(x, y, min(20, 200 / size), label="dropped early", **dot)  # type: ignore[arg-type]
        if best:
            y, x = zip(*best, strict=True)
            axes.scatter(x, y, 130, "gold", marker="*", edgecolors="black", label="the winner")
        axes.set(xlabel="End of the span (left out)", xlim=(min(stops) - 0.5, depth + 0.5))
        axes.set(ylabel="First layer", ylim=(min(starts) - 0.5, max(starts) + 0.5))
        axes.grid(False)
        for drawn in (axes.xaxis, axes.yaxis):
            drawn.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
        _legend(axes)
    return png.getvalue()


def path(layers: Sequence[int], scales: Sequence[Sequence[float]]) -> bytes:
    """The layer that each step runs. A step with other scales than 1 is coloured by their mean."""
    png, steps, by_branch = io.BytesIO(), np.arange(len(layers)), np.array(scales)
    is_scaled, means = (by_branch != 1).any(axis=1), by_branch.mean(axis=1)
    with drawing(png) as axes:
        axes.plot(steps, layers, ".-", c="#6b7480", lw=1, label="a step")
        if is_scaled.any():
            at = steps[is_scaled], np.array(layers)[is_scaled]
            dots = axes.scatter(
                *at, 45, means[is_scaled], zorder=3, label="a step with learned scales"
            )
            axes.figure.colorbar(dots, shrink=0.8, label="Mean scale of its two branches")
        axes.set(xlabel="Step", ylabel="Layer")
        for drawn in (axes.xaxis, axes.yaxis):
            drawn.set_major_locator(ticker.MaxNLocator(integer=True))
        _legend(axes)
    return png.getvalue()


def cloud(
    groups: Mapping[str, Sequence[tuple[float, float]]], x: Axis, y: Axis, reach: float
) -> bytes:
    """Points about a line at zero. Those more than `reach` below it are drawn at the edge."""
    png, looks = io.BytesIO(), [("#b9c1ca", ".", 14), ("#0072b2", "o", 18), ("#d55e00", "*", 130)]
    with drawing(png) as axes:
        axes.axhline(0, c="black", lw=0.8)
        for (label, points), (colour, marker, size) in zip(groups.items(), looks, strict=True):
            if points:
                across, up = zip(*points, strict=True)
                axes.scatter(
                    across, np.maximum(up, -reach), size, colour, marker=marker, label=label
                )
        axes.set(xlabel=x.label, ylabel=y.label)
        _legend(axes)
    return png.getvalue()


def lines(series: Mapping[str, Sequence[float | None]], x: Axis, y: Axis) -> bytes:
    """Values against their own positions, with a gap for each None."""
    png, looks = io.BytesIO(), _looks(list(series))
    with drawing(png, 3.4 + 0.11 * len(series)) as axes:
        for label, values in series.items():
            axes.plot(np.array(values, float), c=looks[label][0], lw=1.3, label=label)
        axes.set_xlabel(x.label)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
        shown = [value for values in series.values() for value in values if value]
        _label(axes, axes.yaxis, y, shown or [1])
        _legend(axes)
    return png.getvalue()


def _looks(labels: Sequence[str]) -> dict[str, tuple[str, str]]:
    others = [label for label in dict.fromkeys(labels) if label not in _KEPT]
    return _KEPT | dict(zip(others, zip(cycle(_OTHERS), cycle("o^vP*<")), strict=False))


def _bounds(estimates: Sequence[Estimate]) -> tuple[list[float], list[float]]:
    lows = [e.value if e.low is None else e.low for e in estimates]
    return lows, [e.value if e.high is None else e.high for e in estimates]


def _label(axes: Axes, drawn: Drawn, axis: Axis, values: Sequence[float]) -> None:
    """A few wild answers would flatten every other error, so such an axis turns logarithmic."""
    name, label = "x" if drawn is axes.xaxis else "y", axis.label
    if axis.scale == "error" and max(values) > 30 * max(min(values), 1):
        axes.set(**{f"{name}scale": "symlog"})
        axes.set(**{f"{name}lim": (0, 3 * max(values))})
        label += " (logarithmic)"
        drawn.set_major_formatter("{x:g}")
    if axis.scale == "log":
        axes.set(**{f"{name}scale": "log"})
        drawn.set_major_locator(
            ticker.LogLocator(subs=(1, 2, 5) if max(values) < 300 * min(values) else (1,))
        )
        drawn.set_major_formatter("{x:g}")
        drawn.set_minor_formatter(ticker.NullFormatter())
        axes.set(**{f"{name}lim": (min(values) / 1.6, max(values) * 1.6)})
    if axis.scale == "share":
        drawn.set_major_formatter(ticker.PercentFormatter(1))
    if axis.scale == "error":
        axes.set(**{f"{name}lim": (0, None)})
    drawn.set_label_text(label)


def _legend(axes: Axes) -> None:
    handles, labels = axes.get_legend_handles_labels()
    if names := list(map(_short, labels)):
        axes.figure.legend(handles, names, loc="outside lower center", ncols=2, frameon=False)


def _short(label: str) -> str:
    return label if len(label) <= 34 else f"{label[:20]}...{label[-11:]}"
