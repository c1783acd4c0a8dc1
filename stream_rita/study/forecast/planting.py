"""A real log as a world: its own attendance and noise, with individual effects planted in it.

Adding an effect to the values would break their ties, and a policy that ranks would then see even the
smallest effect perfectly. So an effect instead moves a value's place among all the log's values, by a shift
in log-odds (a proportional-odds model). Right-or-wrong answers stay right or wrong, and no effect gives back
the log itself.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from stream_rita.core.arrays import Floats, Ints
from stream_rita.study.forecast.recording import Recording
from stream_rita.study.worlds import Attribute, Effect, Period, Realisation, World

_LOG_ODDS_SD = math.pi / math.sqrt(3)  # Of the logistic distribution; turns effects in SDs into log-odds.
PLANTED = "planted"  # The name of the attribute that explains some of the effects.


@dataclass(frozen=True, eq=False, kw_only=True)
class PlantedPeriod(Period):
    """Also holds what the report would know of the period, and the policy does not need."""

    number_in_log: int
    outcomes_in_log: Ints  # How many made each response.


class PlantedLog(Realisation):
    """A recording with seeded effects, in which each of its individuals appears `copies` times.

    The first arm is better by `advantage` on average, and `spread` is the SD over individuals of the
    difference between two arms. Both are in SDs of the recorded values. An attribute with nine values has
    the share `explained` of the effects' variance.

    Each copy has effects of its own, and starts one response further into the individual's responses, going
    round at the end. If copies shared each period's luck, `pooled` would take it for a change in everyone.
    """

    def __init__(
        self,
        recording: Recording,
        advantage: float,
        spread: float,
        seed: int,
        copies: int = 1,
        explained: float = 0,
    ) -> None:
        names, sd = recording.experiment.arms, spread * _LOG_ODDS_SD / math.sqrt(2)
        lead = recording.experiment.sign * advantage * _LOG_ODDS_SD / 2
        arms = {name: Effect(mean=lead if name == names[0] else -lead, sd=sd) for name in names}
        attributes = {PLANTED: Attribute(values=9, explains=explained)} if explained else {}
        world = World(arms=arms, noise_sd=0, attributes=attributes)
        super().__init__(world.attending(recording.attendance.repeated(copies)), seed)
        self.recording, self.copies = recording, copies

    @property
    def joined(self) -> Ints:
        """The log's number of the period in which each individual joins."""
        return np.repeat(self.recording.period_numbers, [len(joining) for joining, _ in self.attendance()])

    def periods(self) -> Iterator[PlantedPeriod]:
        for period in periods_of([self]):
            yield replace(period, expected=period.expected[:, 0], responses=period.responses[:, 0])


def periods_of(logs: Sequence[PlantedLog]) -> Iterator[PlantedPeriod]:
    """The periods of logs that differ only in effects and seeds. Tables are by arm, log and individual."""
    first, recording = logs[0], logs[0].recording
    odds_ratios = np.exp(np.stack([next(log.effects()) for log in logs], axis=1))
    _, with_seed, seed_of = np.unique([log.seed for log in logs], return_index=True, return_inverse=True)
    randoms = [logs[at].random("ties") for at in with_seed]
    firsts = recording.responses_each.cumsum() - recording.responses_each
    originals, upcoming = np.divmod(np.arange(first.size), first.copies)
    for past, (joining, present) in enumerate(first.attendance()):
        who = originals[present]
        recorded = firsts[who] + upcoming[present] % recording.responses_each[who]
        upcoming[present] += 1
        sizes = recording.sizes[recorded]
        odds = _odds_of(recording, recorded, randoms)
        responses = _means_at(recording, odds.take(seed_of, axis=0), odds_ratios.take(present, axis=2), sizes)
        # A better arm never gives a worse value, so the responses also tell the oracle which arm is best.
        yield PlantedPeriod(
            past + 1,
            joining,
            present,
            responses,
            responses,
            number_in_log=recording.period_numbers[past],
            outcomes_in_log=recording.outcomes[recorded],
        )


def _odds_of(recording: Recording, recorded: Ints, randoms: list[np.random.Generator]) -> Floats:
    """For each value of these responses, the log's values below it over those above it.

    Tied values are spread at random over the places that they share, in a row for each generator.
    """
    sizes = recording.sizes[recorded]
    at = (recording.starts[recorded] - sizes.cumsum() + sizes).repeat(sizes) + np.arange(sizes.sum())
    places = np.empty((len(randoms), len(at)))
    for row, random in zip(places, randoms, strict=True):
        random.random(out=row)
    places *= recording.tied.take(at)
    places += recording.below.take(at)
    places /= np.maximum(len(recording.ordered) - places, 1e-9)
    return places


def _means_at(recording: Recording, odds: Floats, odds_ratios: Floats, sizes: Ints) -> Floats:
    """Each response's mean under each arm, once that arm has moved the places of its values."""
    count, moved = len(recording.ordered), odds_ratios.repeat(sizes, axis=2)
    # The new place is `count - count / (1 + odds)`. These are the largest arrays, so it is found in place.
    moved *= odds
    moved += 1
    np.subtract(count, np.divide(count, moved, out=moved), out=moved)
    values = recording.ordered.take(moved.astype(np.intp), mode="clip")
    means: Floats = np.add.reduceat(values, sizes.cumsum() - sizes, axis=2) / sizes
    return means
