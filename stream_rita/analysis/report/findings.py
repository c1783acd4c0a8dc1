"""Every figure in a report, which is also what `--json` prints."""

from collections import Counter
from dataclasses import dataclass

import msgspec
import numpy as np

from stream_rita.analysis.report.evidence import Evidence
from stream_rita.analysis.report.holdout import Holdout, Immediate, assess_policy, share
from stream_rita.core.arrays import Array
from stream_rita.core.closing.summary import PROBABILITY_BINS
from stream_rita.core.errors import RitaError
from stream_rita.core.estimates.arms import Contrast, arm_effects, is_balanced
from stream_rita.core.estimates.diagnosis import Association, diagnose
from stream_rita.core.events.fields import MOST_ATTRIBUTES
from stream_rita.core.settings import Experiment


@dataclass(frozen=True)
class Arms:
    """How much a period's response depends on that period's arm, outside the holdout."""

    reference: str | None  # None if there is no estimate, and then the next two are empty.
    means: dict[str, float]
    contrasts: dict[str, Contrast]
    individuals: dict[str, int]  # Who gave a response on each arm, after a draw.
    responses: int
    not_drawn: int  # Responses left out because their probability was 1.
    balanced: bool


@dataclass(frozen=True)
class Course:
    """How arms were given outside the holdout. Lists have an entry for each period with a response."""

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
    settings: Experiment | None  # This, `holdout`, `immediate` and `diagnosis` need an export.
    ended_in: int | None
    holdout: Holdout | None
    immediate: list[Immediate]
    arms: Arms
    course: Course
    diagnosis: list[Association]
    notes: list[str]


def find(evidence: Evidence, reference: str | None = None) -> Findings:
    """`reference` is the arm that the others are compared with, by default the first."""
    if reference is not None and reference not in evidence.arms:
        raise RitaError(f"There is no arm {reference!r}. Choose from {', '.join(map(repr, evidence.arms))}.")
    manifest, course, notes = evidence.manifest, _course(evidence), list(evidence.notes)
    holdout, immediate = assess_policy(evidence, manifest) if manifest else (None, [])
    return Findings(
        title=evidence.title,
        individuals=evidence.individuals,
        settings=manifest.experiment if manifest else None,
        ended_in=manifest.ended_in if manifest else None,
        holdout=holdout,
        immediate=immediate,
        arms=_arms(evidence, reference or evidence.arms[0]),
        course=course,
        diagnosis=_diagnosis(evidence, notes) if manifest else [],
        notes=notes,
    )


def _arms(evidence: Evidence, reference: str) -> Arms:
    counts, weights, sums = evidence.weighted_sums()
    drawn = int(counts.sum())
    names = [reference, *(arm for arm in evidence.arms if arm != reference)]
    order = [evidence.arms.index(arm) for arm in names]
    effects = arm_effects(counts, weights[:, order], sums[:, order])
    return Arms(
        reference=reference if effects else None,
        means=dict(zip(names, effects.means, strict=True)) if effects else {},
        contrasts=dict(zip(names[1:], effects.contrasts, strict=True)) if effects else {},
        individuals=dict(zip(evidence.arms, np.count_nonzero(weights, axis=0).tolist(), strict=True)),
        responses=drawn,
        not_drawn=evidence.not_drawn(),
        balanced=effects is None or is_balanced(weights),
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
        shares=dict(zip(evidence.all_arms, shares_by("arm", len(evidence.all_arms)).T.tolist(), strict=True)),
        switch_rates=list(map(share, by_period("switched"), by_period("followed"))),
        probability_of=evidence.arms[0] if len(evidence.all_arms) == 2 else None,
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
    return diagnose(evidence.all_arms, final["arm"], attributes)
