"""Measures each result that the paper reports, and says whether it reproduces. Nothing is tuned to match."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from stream_rita.core.arrays import Floats
from stream_rita.study.baselines import Rct
from stream_rita.study.simulation import CorePolicy, Track, experiment_for, run
from stream_rita.study.worlds import PAPER_WORLDS, Realisation

ENOUGH_SEEDS = 100  # Fewer give too narrow a range, which would fail results that do reproduce.


@dataclass(frozen=True)
class PaperRun:
    """RITA and the RCT baseline on one seed of one of the paper's worlds."""

    realisation: Realisation
    rita: Track
    baseline: Track

    @property
    def effects(self) -> Floats:
        return next(self.realisation.effects())

    @property
    def gains(self) -> Floats:
        return self.rita.gains(self.baseline)

    def median_gain(self, baseline_is_right: bool) -> float:
        right = self.effects.argmax(axis=0) == self.baseline.last_arms
        return float(np.median(self.gains[right == baseline_is_right]))

    def ahead_from(self) -> int:
        """The period from which RITA's mean cumulative outcome stays above the baseline's."""
        behind = np.flatnonzero(np.less_equal(self.rita.mean_totals, self.baseline.mean_totals))
        return int(behind.max(initial=-1)) + 2


@dataclass(frozen=True)
class _Claim:
    """One result as the paper prints it, and how to measure it in a run."""

    label: str
    worlds: tuple[int, ...]
    measure: Callable[[PaperRun], float]
    printed: str
    span: tuple[float, float] | None = None  # What `printed` allows, where it is not one number.


_CLAIMS = (
    _Claim("World 4 mean gain", (4,), lambda run: run.gains.mean(), "11.45"),
    _Claim("World 4 SD of gain", (4,), lambda run: run.gains.std(ddof=1), "21.08"),
    _Claim("World 4 median gain, baseline's arm is worse", (4,), lambda run: run.median_gain(False), "21.91"),
    _Claim("World 4 median gain, baseline's arm is better", (4,), lambda run: run.median_gain(True), "-0.71"),
    _Claim("World 1 median gain", (1,), lambda run: float(np.median(run.gains)), "-1.00"),
    _Claim("World 2 mean gain", (2,), lambda run: run.gains.mean(), "positive", (0, np.inf)),
    _Claim("World 3 mean gain", (3,), lambda run: run.gains.mean(), "positive", (0, np.inf)),
    _Claim("Worlds 2, 3: period from which RITA stays ahead", (2, 3), PaperRun.ahead_from, "7 to 8", (7, 8)),
)


class CheckedClaim(msgspec.Struct):
    """The paper reports one run. A result reproduces if it lies between our 1st and 99th percentiles."""

    figure: str
    paper: str
    mean: float
    low: float
    high: float
    reproduces: bool | None  # None below `ENOUGH_SEEDS`.


class Reproduction(msgspec.Struct):
    seeds: int
    rows: list[CheckedClaim]
    figures: list[str]  # The files drawn.


def paper_run(number: int, seed: int) -> PaperRun:
    realisation = Realisation(PAPER_WORLDS[number], seed)
    tracks = run(realisation, experiment_for(realisation.world), {"rita": CorePolicy, "baseline": Rct})
    return PaperRun(realisation, **tracks)


def reproduce(seeds: Sequence[int], after_seed: Callable[[], object] = lambda: None) -> list[CheckedClaim]:
    found: dict[_Claim, list[float]] = {claim: [] for claim in _CLAIMS}
    for seed in seeds:
        runs = {number: paper_run(number, seed) for number in PAPER_WORLDS}
        for claim, values in found.items():
            values += [claim.measure(runs[number]) for number in claim.worlds]
        after_seed()
    return [_row(claim, values, len(seeds)) for claim, values in found.items()]


def _row(claim: _Claim, values: list[float], seeds: int) -> CheckedClaim:
    low, high = np.percentile(values, [1, 99]).tolist()
    least, most = claim.span or (float(claim.printed),) * 2
    reproduces = low <= most and least <= high if seeds >= ENOUGH_SEEDS else None
    return CheckedClaim(claim.label, claim.printed, float(np.mean(values)), low, high, reproduces)
