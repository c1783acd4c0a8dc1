"""One individual's stored record in plain fields, for `show`."""

import math
from typing import Any

import msgspec
import numpy as np

from stream_rita.core import draws
from stream_rita.core.arrays import Columns
from stream_rita.core.experiment.part import ExperimentPart
from stream_rita.core.formats.checkpoint import restore
from stream_rita.core.formats.outputs import probabilities_by_arm
from stream_rita.core.shard import Shard
from stream_rita.core.state.counts import ShardState
from stream_rita.core.state.members import Group, Reason, guardrail_prefixes


class Totals(msgspec.Struct):
    total: float
    outcomes: int
    uncredited: int


class EstimateSources(msgspec.Struct):
    """How far someone's expected response on one arm is from everyone's, in two parts that add up."""

    from_attributes: float
    from_responses: float
    own_weight: float  # How far their own responses have taken over, from 0 to 1.


class Profile(msgspec.Struct):
    """An individual in one experiment."""

    individual: str
    arm: str
    period: int
    probability: float
    probabilities: dict[str, float]
    reason: str
    switched: bool
    previous_arm: str
    response: float | None
    rank: float | None
    merits: dict[str, float]  # How well each arm suits them, as a share of the ranking.
    holdout: bool
    first_period: int
    last_period: int | None
    open_period: Totals  # Credited outcomes only.
    lifetime: Totals  # All valid outcomes of closed periods.
    level: float | None
    attributes: dict[str, Any]
    experiment: str
    entered: bool  # False for an outsider who only has an override.
    off: bool  # While it is, they get the default arm in place of `arm`.
    guardrails: dict[str, Totals]  # Of closed periods.
    estimates: dict[str, EstimateSources]  # By arm. Empty unless the policy has learned with attributes.


def shard_of_one(state: ShardState, individual: str, record: bytes) -> Shard:
    """A shard that holds only this individual, in its first row."""
    shard = Shard(0, state, lambda _: True)
    restore(shard, {individual.encode(): record})
    return shard


def profiles_of(state: ShardState, individual: str, record: bytes) -> dict[str, Profile]:
    """By experiment, for those that the individual is in."""
    parts = shard_of_one(state, individual, record).experiments
    return {name: _profile(part, individual) for name, part in parts.items() if part.members.size}


def _profile(part: ExperimentPart, individual: str) -> Profile:
    lifecycle, members, names = part.lifecycle, part.members, part.lifecycle.arm_names
    stored = {name: members[name][0].tolist() for name in members.layout.names or ()}
    memory = members.gather(part.policy.memory_fields, members.everyone)
    merits = part.policy.merits(part.state.common, memory)
    has_level = stored["last_period"] > lifecycle.discarded and not math.isnan(stored.get("level", math.nan))
    return Profile(
        individual=individual,
        arm=names[stored["arm"]],
        period=stored["period"],
        probability=stored["ppm"][stored["arm"]] / draws.CERTAIN,
        probabilities=probabilities_by_arm(lifecycle, stored["ppm"]),
        reason=Reason(stored["reason"]).name,
        switched=stored["arm"] != stored["previous_arm"],
        previous_arm=names[stored["previous_arm"]],
        response=None if math.isnan(stored["response"]) else stored["response"],
        rank=None if math.isnan(stored["rank"]) else round(stored["rank"], 6),
        merits=dict(zip(part.experiment.arms, merits[0].round(6).tolist(), strict=True)),
        holdout=stored["group"] == Group.holdout,
        first_period=stored["first_period"],
        last_period=stored["last_period"] or None,
        open_period=Totals(stored["total"], stored["count"], stored["uncredited_count"]),
        lifetime=Totals(stored["lifetime_total"], stored["lifetime_count"], stored["lifetime_uncredited"]),
        level=stored["level"] if has_level else None,
        attributes=msgspec.json.decode(members.population.attributes.get(0, b"{}")),
        experiment=lifecycle.name,
        entered=stored["group"] != Group.outsider,
        off=lifecycle.is_off,
        guardrails={
            metric: Totals(stored[prefix + "lifetime_total"], stored[prefix + "lifetime_count"], 0)
            for metric, prefix in guardrail_prefixes(lifecycle).items()
        },
        estimates=_estimates(part, memory) if stored["group"] not in (Group.holdout, Group.outsider) else {},
    )


def _estimates(part: ExperimentPart, memory: Columns) -> dict[str, EstimateSources]:
    if (sources := part.policy.sources(part.state.common, memory)) is None:
        return {}
    sign = part.experiment.sign
    rows = np.vstack((sign * sources.attributes, sign * sources.responses, sources.own_weight)).T + 0.0
    return {arm: EstimateSources(*row) for arm, row in zip(part.experiment.arms, rows.tolist(), strict=True)}
