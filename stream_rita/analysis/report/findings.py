"""Every figure in a report, which is also what `--json` prints."""

from collections import Counter
from dataclasses import dataclass

import msgspec
import numpy as np

from stream_rita.analysis.report.evidence import Evidence
from stream_rita.analysis.report.holdout import Holdout, Immediate, PolicySums, share
from stream_rita.analysis.report.responses import NO_ARM, ResponseSums
from stream_rita.core.arrays import Array
from stream_rita.core.errors import RitaError
from stream_rita.core.estimates.activity import POLICY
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
    manifest, notes, groups = evidence.manifest, list(evidence.notes), evidence.people.get("group")
    size = evidence.individuals if groups is None else len(groups)
    sums = ResponseSums(size, len(evidence.arms), len(evidence.all_arms))
    policy = PolicySums(evidence, manifest) if manifest else None
    for rows in evidence.batches():
        if policy:
            policy.add(rows)
        on_policy = slice(None) if groups is None else np.flatnonzero(groups[rows["who"]] == POLICY)
        sums.add({name: column[on_policy] for name, column in rows.items()})
    holdout, immediate = policy.assess() if policy else (None, [])
    return Findings(
        title=evidence.title,
        individuals=evidence.individuals,
        settings=manifest.experiment if manifest else None,
        ended_in=manifest.ended_in if manifest else None,
        holdout=holdout,
        immediate=immediate,
        arms=_arms(evidence, sums, reference or evidence.arms[0]),
        course=_course(evidence, sums),
        diagnosis=_diagnosis(evidence, sums, notes) if manifest else [],
        notes=notes,
    )


def _arms(evidence: Evidence, sums: ResponseSums, reference: str) -> Arms:
    counts, weights = sums.counts, sums.weights
    names = [reference, *(arm for arm in evidence.arms if arm != reference)]
    order = [evidence.arms.index(arm) for arm in names]
    effects = arm_effects(counts, weights[:, order], sums.totals[:, order])
    return Arms(
        reference=reference if effects else None,
        means=dict(zip(names, effects.means, strict=True)) if effects else {},
        contrasts=dict(zip(names[1:], effects.contrasts, strict=True)) if effects else {},
        individuals=dict(zip(evidence.arms, np.count_nonzero(weights, axis=0).tolist(), strict=True)),
        responses=int(counts.sum()),
        not_drawn=sums.not_drawn,
        balanced=effects is None or is_balanced(weights),
    )


def _course(evidence: Evidence, sums: ResponseSums) -> Course:
    responses = sums.by_period("arms").sum(axis=1)

    def shares_by(name: str) -> Array:
        shares: Array = sums.by_period(name) / responses[:, None]
        return shares

    return Course(
        periods=sums.by_period("period").tolist(),
        responses=responses.tolist(),
        shares=dict(zip(evidence.all_arms, shares_by("arms").T.tolist(), strict=True)),
        switch_rates=list(map(share, sums.by_period("switched"), sums.by_period("followed"))),
        probability_of=evidence.arms[0] if len(evidence.all_arms) == 2 else None,
        probability_shares=shares_by("tenths").tolist(),
    )


def _diagnosis(evidence: Evidence, sums: ResponseSums, notes: list[str]) -> list[Association]:
    ranked = sums.ranked_arms != NO_ARM
    texts = evidence.people["attributes"][ranked].tolist()
    decoded = {text: msgspec.json.decode(text) for text in set(texts)}  # Many people have the same ones.
    people = list(map(decoded.__getitem__, texts))
    names = Counter(name for person in people for name in person)
    if len(names) > MOST_ATTRIBUTES:
        notes.append(
            f"Of {len(names):,} attributes, the diagnosis tests the {MOST_ATTRIBUTES} most often given."
        )
    attributes = {
        name: np.array([person.get(name) for person in people], object)
        for name, _ in names.most_common(MOST_ATTRIBUTES)
    }
    return diagnose(evidence.all_arms, sums.ranked_arms[ranked], attributes)
