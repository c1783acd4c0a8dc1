"""Draws the paper's Figures 2 to 5 from our own runs, with a panel for each world."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stream_rita.study.paper.claims import PaperRun, paper_run
from stream_rita.study.worlds import PAPER_WORLDS

# From the Okabe-Ito palette, which stays distinct under colour blindness.
_RITA, _BASELINE, _ARMS = "#0072B2", "#E69F00", ("#009E73", "#CC79A7")
_TITLES = {1: "no one differs", 2: "unobserved differences", 3: "observed ones too", 4: "no best arm overall"}


def _effects(axes: Axes, run: PaperRun) -> None:
    edges = np.arange(-0.65, 2.5, 0.1)  # Centred on tenths, so that World 1's two values get a bar each.
    for name, effects, colour in zip(run.realisation.world.arms, run.effects, _ARMS, strict=True):
        axes.hist(effects, edges.tolist(), color=colour, alpha=0.6, label=f"Arm {name}")
    axes.set(xlabel="Effect per period", ylabel="Individuals")


def _shares(axes: Axes, run: PaperRun) -> None:
    for label, track, colour in (("RITA", run.rita, _RITA), ("RCT baseline", run.baseline, _BASELINE)):
        counts = np.array(track.counts)
        axes.plot(np.arange(len(counts)) + 1, counts[:, 0] / counts.sum(axis=1), color=colour, label=label)
    axes.set(xlabel="Period", ylabel="Share on arm A", ylim=(-0.03, 1.03))


def _mean_outcomes(axes: Axes, run: PaperRun) -> None:
    for label, track, colour in (("RITA", run.rita, _RITA), ("RCT baseline", run.baseline, _BASELINE)):
        axes.plot(run.realisation.start.mean() + np.array([0, *track.mean_totals]), color=colour, label=label)
    axes.text(0.04, 0.9, f"Gain {run.gains.mean():+.1f}", transform=axes.transAxes)
    axes.set(xlabel="Period", ylabel="Mean cumulative outcome", ylim=(0, 75))


def _individual_outcomes(axes: Axes, run: PaperRun) -> None:
    rita, baseline = (run.realisation.start + track.totals for track in (run.rita, run.baseline))
    order = np.argsort(rita)
    axes.plot(rita[order], color=_RITA, label="RITA", zorder=3)
    axes.plot(baseline[order], ".", markersize=2, color=_BASELINE, label="RCT baseline")
    axes.set(xlabel="Individuals, ordered by RITA outcome", ylabel="Cumulative outcome", ylim=(-25, 165))


_FIGURES: dict[str, Callable[[Axes, PaperRun], None]] = {
    "figure-2-effects.png": _effects,
    "figure-3-share-on-a.png": _shares,
    "figure-4-mean-outcome.png": _mean_outcomes,
    "figure-5-individual-outcomes.png": _individual_outcomes,
}


def draw_figures(seed: int, directory: Path) -> list[Path]:
    """Like the paper's, each figure shows one run."""
    runs = {number: paper_run(number, seed) for number in PAPER_WORLDS}
    for name, draw in _FIGURES.items():
        figure = Figure(figsize=(8, 5.6), layout="constrained")
        for axes, (number, run) in zip(figure.subplots(2, 2).flat, runs.items(), strict=True):
            draw(axes, run)
            axes.set_title(f"World {number}: {_TITLES[number]}", loc="left", fontsize=11)
            axes.spines[["top", "right"]].set_visible(False)
        legend = axes.get_legend_handles_labels()
        figure.legend(*legend, loc="outside upper center", ncols=2, frameon=False, markerscale=4)
        figure.savefig(directory / name, dpi=110)
    return [directory / name for name in _FIGURES]
