"""Every figure in a report, which is also what `--json` prints."""

import math
from collections import Counter
from dataclasses import dataclass

import msgspec
import numpy as np

from stream_rita.analysis.export_files import Manifest
from stream_rita.analysis.report.evidence import Evidence
from stream_rita.core.arrays import Array, Columns, Mask
from stream_rita.core.closing.summary import PROBABILITY_BINS
from stream_rita.core.errors import RitaError
from stream_rita.core.estimates import estimates
from stream_rita.core.estimates.diagnosis import Association, diagnose
from stream_rita.core.estimates.estimates import POLICY, Contrast, Interval
from stream_rita.core.events.fields import MOST_ATTRIBUTES
from stream_rita.core.settings import Experiment

_RECENT = 0.25  # The share of the periods, at the end, in which an outcome counts as having stayed.


@dataclass(frozen=True)
class Group:
    """The policy group, or those held out on one arm. The means are None if it is empty."""

    holdout_arm: str | None
    individuals: int
    total: float | None
    outcomes: float | None
    retention: float | None
    uncredited_share: float | None


@dataclass(frozen=True)
class Versus:
    """The policy group less one holdout arm."""

    arm: str
    total: Interval | None
    outcomes: Interval | None
    retention: Interval | None


@dataclass(frozen=True)
class Holdout:
    period: int  # The last that the totals cover.
    alpha: float  # The share of the 5% that this look spends.
    retained_from: int  # Retention is the share with a valid outcome in or after this period.
    groups: list[Group]  # The policy's first.
    versus: list[Versus]  # Empty without a holdout.


@dataclass(frozen=True)
class Arms:
    reference: str | None  # None if there is no estimate, and then the next two are empty.
    means: dict[str, float]
    contrasts: dict[str, Contrast]
    individuals: dict[str, int]  # Who gave a response on each arm, after a draw.
    responses: int
    not_drawn: int  # Responses left out because their probability was 1.
    balanced: bool


@dataclass(frozen=True)
class Course:
    """Outside the holdout, an entry for each period with a response."""

    periods: list[int]
    responses: list[int]
    shares: dict[str, list[float]]
    switch_rates: list[float | None]  # The share on another arm than at their response before.
    probability_of: str | None  # The arm whose probability is shown. None: the one received.
    probability_shares: list[list[float]]  # By tenth.


@dataclass(frozen=True)
class Findings:
    title: str
    individuals: int
    settings: Experiment | None  # This, the holdout and the diagnosis need an export.
    ended_in: int | None
    holdout: Holdout | None
    arms: Arms
    course: Course
    diagnosis: list[Association]
    notes: list[str]


def find(evidence: Evidence, reference: str | None = None) -> Findings:
    """`reference` is the arm that the others are compared with, by default the first."""
    if reference is not None and reference not in evidence.arms:
        raise RitaError(f"There is no arm {reference!r}. Choose from {', '.join(map(repr, evidence.arms))}.")
    manifest, course, notes = evidence.manifest, _course(evidence), list(evidence.notes)
    return Findings(
        title=evidence.title,
        individuals=evidence.individuals,
        settings=manifest.experiment if manifest else None,
        ended_in=manifest.ended_in if manifest else None,
        holdout=_holdout(evidence, manifest) if manifest else None,
        arms=_arms(evidence, reference or evidence.arms[0], sum(course.responses)),
        course=course,
        diagnosis=_diagnosis(evidence, notes) if manifest else [],
        notes=notes,
    )


def _holdout(evidence: Evidence, manifest: Manifest) -> Holdout:
    # Totals stop at the end, and so do the looks: later reports repeat that one, and spend nothing.
    period = manifest.ended_in or manifest.periods
    people = evidence.totals(joined_before=manifest.ended_in or period + 1)
    retained_from = period + 1 - math.ceil(period * _RECENT)
    people["retained"] = people["last_period"] >= retained_from
    arms = evidence.arms if manifest.experiment.holdout else ()
    groups = [
        _group(people, people["group"] == number, arm) for number, arm in enumerate((None, *arms), POLICY)
    ]
    intervals = (
        estimates.against_holdout(people[name], people["group"], len(arms), period) if arms else []
        for name in ("total", "outcomes", "retained")
    )
    return Holdout(
        period, estimates.alpha_at(period), retained_from, groups, list(map(Versus, arms, *intervals))
    )


def _group(people: Columns, members: Mask, arm: str | None) -> Group:
    count = int(members.sum())
    total, outcomes, retained, uncredited = (
        float(people[name][members].sum()) for name in ("total", "outcomes", "retained", "uncredited")
    )
    means = (_share(total, count), _share(outcomes, count), _share(retained, count))
    return Group(arm, count, *means, _share(uncredited, outcomes))


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _arms(evidence: Evidence, reference: str, responses: int) -> Arms:
    counts, weights, sums = evidence.weighted_sums()
    drawn = int(counts.sum())
    names = [reference, *(arm for arm in evidence.arms if arm != reference)]
    order = [evidence.arms.index(arm) for arm in names]
    effects = estimates.arm_effects(counts, weights[:, order], sums[:, order])
    return Arms(
        reference=reference if effects else None,
        means=dict(zip(names, effects.means, strict=True)) if effects else {},
        contrasts=dict(zip(names[1:], effects.contrasts, strict=True)) if effects else {},
        individuals=dict(zip(evidence.arms, np.count_nonzero(weights, axis=0).tolist(), strict=True)),
        responses=drawn,
        not_drawn=responses - drawn,
        balanced=effects is None or estimates.is_balanced(weights),
    )


def _course(evidence: Evidence) -> Course:
    counts = evidence.counts()
    periods, at = np.unique(counts["period"], return_inverse=True)

    def by_period(name: str) -> list[int]:
        sums: list[int] = np.bincount(at, counts[name], len(periods)).astype(np.int64).tolist()
        return sums

    def shares_by(name: str, width: int) -> Array:
        table = np.zeros((len(periods), width))
        np.add.at(table, (at, counts[name]), counts["responses"])
        shares: Array = table / table.sum(axis=1, keepdims=True)
        return shares

    return Course(
        periods=periods.tolist(),
        responses=by_period("responses"),
        shares=dict(zip(evidence.arms, shares_by("arm", len(evidence.arms)).T.tolist(), strict=True)),
        switch_rates=list(map(_share, by_period("switched"), by_period("followed"))),
        probability_of=evidence.arms[0] if len(evidence.arms) == 2 else None,
        probability_shares=shares_by("tenth", PROBABILITY_BINS).tolist(),
    )


def _diagnosis(evidence: Evidence, notes: list[str]) -> list[Association]:
    final = evidence.final_arms()
    people = list(map(msgspec.json.decode, final["attributes"].tolist()))
    names = Counter(name for person in people for name in person)
    if len(names) > MOST_ATTRIBUTES:
        notes.append(
            f"Of {len(names):,} attributes, the diagnosis tests the {MOST_ATTRIBUTES} most often given."
        )
    attributes = {
        name: np.array([person.get(name) for person in people], object)
        for name, _ in names.most_common(MOST_ATTRIBUTES)
    }
    return diagnose(evidence.arms, final["arm"], attributes)
