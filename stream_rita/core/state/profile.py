"""One individual's stored record in plain fields, for lookups, `show` and exports."""

import math
from typing import Any

import msgspec

from stream_rita.core import draws
from stream_rita.core.formats.checkpoint import split_tail, unpack_records
from stream_rita.core.policies import load_policy
from stream_rita.core.state.assignment import ShardState
from stream_rita.core.state.population import Reason, record_layout


class Totals(msgspec.Struct):
    total: float
    outcomes: int
    uncredited: int


class Profile(msgspec.Struct):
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


def profile_of(state: ShardState, individual: str, value: bytes) -> Profile:
    experiment = state.timeline.experiment
    layout, policy, arms = record_layout(experiment), load_policy(experiment), experiment.arms
    records = unpack_records([value], layout)
    stored = {name: records[name].tolist()[0] for name in layout.names or ()}
    merits = policy.merits(state.common, {column[0]: records[column[0]] for column in policy.columns()})
    probabilities = [chance / draws.CERTAIN for chance in stored["ppm"]]
    return Profile(
        individual=individual,
        arm=arms[stored["arm"]],
        period=stored["period"],
        probability=probabilities[stored["arm"]],
        probabilities=dict(zip(arms, probabilities, strict=True)),
        reason=Reason(stored["reason"]).name,
        switched=stored["arm"] != stored["previous_arm"],
        previous_arm=arms[stored["previous_arm"]],
        response=None if math.isnan(stored["response"]) else stored["response"],
        rank=None if math.isnan(stored["rank"]) else round(stored["rank"], 6),
        merits=dict(zip(arms, merits[0].round(6).tolist(), strict=True)),
        holdout=bool(draws.held_out(draws.seeds_of(experiment.salt, [individual]), experiment.holdout)[0]),
        first_period=stored["first_period"],
        last_period=stored["last_period"] or None,
        open_period=Totals(stored["total"], stored["count"], stored["uncredited_count"]),
        lifetime=Totals(stored["lifetime_total"], stored["lifetime_count"], stored["lifetime_uncredited"]),
        level=stored.get("level") if stored["last_period"] > state.timeline.discarded else None,
        attributes=msgspec.json.decode(split_tail(value, layout)[1] or b"{}"),
    )
