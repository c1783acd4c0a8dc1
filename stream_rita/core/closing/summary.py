"""A closed period in figures: each shard's tally, and the summary that they add up to."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, ClassVar

import msgspec
import numpy as np

from stream_rita.core.closing.ranking import Pool
from stream_rita.core.draws import CERTAIN
from stream_rita.core.events.fields import iso_time
from stream_rita.core.events.timeline import Close
from stream_rita.core.formats.outputs import Messages
from stream_rita.core.records import Topic
from stream_rita.core.settings import Experiment, from_plain, to_plain

FATES = ("applied", "wrong_arm", "late", "repeat", "forgotten", "rejected")
RARER_FATES = ("outside", "off", "unrelated")  # Listed only where they occur.
PROBABILITY_BINS = 10


class Tally(msgspec.Struct):
    """One shard's counts for one period. Whole numbers add up the same however the shards are cut."""

    events: dict[str, int]  # By fate.
    enrolled: list[int]  # This and the other lists have an entry for each arm on offer.
    expected: list[int]  # Probabilities in ppm, summed over the ranked.
    variance: list[int]  # p(1 - p) in ppm, likewise.
    spread: list[list[int]]  # New probabilities of the ranked, by tenth.
    responded: int = 0
    switched: int = 0
    switched_back: int = 0
    held: int = 0


class ArmSummary(msgspec.Struct):
    enrolled: int
    count: int
    mean_response: float | None
    expected: float
    variance: float
    probability_spread: list[int]


class Summary(msgspec.Struct):
    """One record of `.periods`."""

    topic: ClassVar[Topic] = "periods"

    period: int
    time: str
    status: str
    detail: str | None
    enrolled: int
    responded: int
    ranked: int
    tied: int
    switched: int
    switch_rate: float | None
    switched_back: int
    caliper_holds: int
    arms: dict[str, ArmSummary]
    uncredited: dict[str, int]
    events: dict[str, int]
    settings: Experiment
    experiment: str = ""  # Format 1 had none.

    def encode(self) -> Iterator[Messages]:
        yield [self.settings.name], [msgspec.json.encode(self, enc_hook=to_plain)]


decode_summary = msgspec.json.Decoder(Summary, dec_hook=from_plain).decode


def listed_fates(counts: Counter[str]) -> dict[str, int]:
    return {fate: counts[fate] for fate in (*FATES, *RARER_FATES) if fate in FATES or counts[fate]}


def summarise(experiment: Experiment, close: Close, status: str, pool: Pool, tallies: list[Tally]) -> Summary:
    def total(name: str) -> Any:
        return np.sum([getattr(tally, name) for tally in tallies], axis=0).tolist()

    events = sum((Counter(tally.events) for tally in tallies), Counter[str]())
    ranked = len(pool.scores) if status == "ranked" else 0
    switched = total("switched")
    columns = zip(pool.by_arm, *map(total, ("enrolled", "expected", "variance", "spread")), strict=True)
    arms = [
        ArmSummary(
            enrolled=enrolled,
            count=len(scores),
            mean_response=float(scores.mean()) * experiment.sign + 0.0 if len(scores) else None,
            expected=expected / CERTAIN,
            variance=variance / CERTAIN,
            probability_spread=spread,
        )
        for scores, enrolled, expected, variance, spread in columns
    ]
    details = {
        "too_few": f"{len(pool.scores)} responses to rank, and min_ranked is {experiment.min_ranked}",
        "paused": "the experiment is paused",
        "discarded": "the boundary discarded this period",
        "ended": "the experiment has ended",
        "off": "the experiment is switched off",
    }
    return Summary(
        period=close.period,
        time=iso_time(close.time_s),
        status=status,
        detail=f"Nothing was learned: {details[status]}." if status in details else None,
        enrolled=sum(arm.enrolled for arm in arms),
        responded=total("responded"),
        ranked=ranked,
        tied=pool.tied() if ranked else 0,
        switched=switched,
        switch_rate=switched / ranked if ranked else None,
        switched_back=total("switched_back"),
        caliper_holds=total("held"),
        arms=dict(zip(experiment.arms, arms, strict=True)),
        uncredited={fate: events[fate] for fate in ("wrong_arm", "late")},
        events=listed_fates(events),
        settings=experiment,
        experiment=experiment.name,
    )
