"""The report's figures, as SVG."""

import io
import textwrap
import warnings
from collections.abc import Callable, Sequence
from itertools import cycle

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from stream_rita.analysis.report.findings import Course, Findings
from stream_rita.analysis.report.holdout import Holdout

# The Okabe-Ito palette, which stays distinct under colour blindness.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#999999")
_INK = "#30363d"
_LABEL_LIMIT = 24
_MOST_COLUMNS = 400  # In the heat map, which has no room for more.
_STYLE = {
    "text.parse_math": False,  # An arm's name may hold dollar signs.
    "svg.fonttype": "none",  # The browser draws the text, so every script shows.
    "svg.hashsalt": "stream-rita",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


def draw_figures(findings: Findings) -> dict[str, bytes]:
    """Draws the figures that have something to show, by name."""
    figures, holdout, course = {}, findings.holdout, findings.course
    if holdout and any(versus.lift for versus in holdout.versus):
        height_in = 0.9 + 0.4 * len(holdout.versus)
        figures["holdout"] = _svg(lambda axes: _holdout(axes, holdout), height_in)
    if course.periods:
        figures["shares"] = _svg(lambda axes: _shares(axes, course), 2.6)
        figures["probabilities"] = _svg(lambda axes: _probabilities(axes, course), 2.8)
    if any(rate is not None for rate in course.switch_rates):
        figures["switches"] = _svg(lambda axes: _switches(axes, course), 2.2)
    return figures


def _svg(draw: Callable[[Axes], None], height_in: float) -> bytes:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure, svg = Figure((8, height_in), layout="constrained"), io.BytesIO()
        draw(figure.subplots())
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return svg.getvalue()


def _label(arm: str) -> str:
    """Short, and without the control characters that XML forbids."""
    text = "".join(character if character.isprintable() else " " for character in arm)
    return text if len(text) <= _LABEL_LIMIT else f"{text[: _LABEL_LIMIT - 9]}…{text[-8:]}"


def _holdout(axes: Axes, holdout: Holdout) -> None:
    better = "higher" if holdout.sign > 0 else "lower"
    for row, (versus, colour) in enumerate(zip(holdout.versus, cycle(_COLOURS))):
        if gap := versus.lift:
            axes.plot([gap.low, gap.high], [row, row], color=colour, linewidth=2.5)
            axes.plot(gap.estimate, row, "o", color=colour, markersize=8)
    axes.axvline(0, color=_INK, linewidth=1, linestyle="--")
    axes.set_yticks(
        range(len(holdout.versus)), [f"Against {_label(versus.arm)}" for versus in holdout.versus]
    )
    axes.set(
        ylim=(len(holdout.versus) - 0.4, -0.6),
        xlabel=f"Policy minus holdout, in {holdout.judged_on} ({better} is better)",
    )


def _over_periods(axes: Axes, course: Course, label: str) -> None:
    margin = max(0.5, (course.periods[-1] - course.periods[0]) / 200)
    axes.set(xlabel="Period", ylabel=label, xlim=(course.periods[0] - margin, course.periods[-1] + margin))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))


def _lines(
    axes: Axes, course: Course, label: str, series: Sequence[Sequence[float | None]], colours: Sequence[str]
) -> None:
    marker = "." if len(course.periods) <= 100 else ""
    for values, colour in zip(series, cycle(colours)):
        axes.plot(course.periods, np.array(values, float), color=colour, marker=marker, clip_on=False)
    _over_periods(axes, course, label)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y", color="#e5e7eb")


def _shares(axes: Axes, course: Course) -> None:
    _lines(axes, course, "Share of responses", list(course.shares.values()), _COLOURS)
    axes.set_ylim(0, 1)
    axes.legend(axes.lines, list(map(_label, course.shares)), loc="upper left", bbox_to_anchor=(1, 1))


def _switches(axes: Axes, course: Course) -> None:
    _lines(axes, course, "Switch rate", [course.switch_rates], [_INK])
    axes.set_ylim(0, min(1, max(0.05, *(1.15 * (rate or 0) for rate in course.switch_rates))))


def _probabilities(axes: Axes, course: Course) -> None:
    periods, shares = np.array(course.periods), np.array(course.probability_shares)
    first, count = periods[0], periods[-1] - periods[0] + 1
    width = -(-count // _MOST_COLUMNS)
    counts = np.zeros((-(-count // width), shares.shape[1]))
    np.add.at(counts, (periods - first) // width, shares * np.array(course.responses)[:, None])
    image = axes.imshow(
        (counts / counts.sum(axis=1, keepdims=True).clip(1)).T,
        origin="lower",
        aspect="auto",
        interpolation="nearest",
        cmap="Blues",
        norm=PowerNorm(0.5, 0, 1),  # Otherwise a share of a few percent would not show.
        extent=(first - 0.5, first - 0.5 + width * len(counts), 0, 1),
    )
    arm = "the arm received" if course.probability_of is None else _label(course.probability_of)
    _over_periods(axes, course, textwrap.fill(f"Probability of {arm}", _LABEL_LIMIT))
    axes.figure.colorbar(
        image, label="Share of responses", format=PercentFormatter(1), ticks=[0, 0.05, 0.25, 0.5, 1], pad=0.02
    )
