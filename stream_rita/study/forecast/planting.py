"""A real log as a world: its own attendance and noise, with individual effects planted in it.

Adding an effect to the values would break their ties, and a policy that ranks would then see even the
smallest effect perfectly. So an effect instead moves a value's place among all the log's values, by a shift
in log-odds (a proportional-odds model). Right-or-wrong answers stay right or wrong, and no effect gives back
the log itself.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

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
        self.recording, self._copies = recording, copies

    @property
    def joined(self) -> Ints:
        """The log's number of the period in which each individual joins."""
        return np.repeat(self.recording.period_numbers, [len(joining) for joining, _ in self._attend()])

    def periods(self) -> Iterator[PlantedPeriod]:
        recording, random, odds_ratios = self.recording, self.random("ties"), np.exp(next(self.effects()))
        firsts = recording.responses_each.cumsum() - recording.responses_each
        originals, upcoming = np.divmod(np.arange(self.size), self._copies)
        for past, (joining, present) in enumerate(self._attend()):
            who = originals[present]
            recorded = firsts[who] + upcoming[present] % recording.responses_each[who]
            upcoming[present] += 1
            responses = self._moved(recorded, odds_ratios.take(present, axis=1), random)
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

    def _moved(self, recorded: Ints, odds_ratios: Floats, random: np.random.Generator) -> Floats:
        """What these recorded responses become under each arm."""
        recording, count = self.recording, len(self.recording.ordered)
        sizes = recording.sizes[recorded]
        starts = sizes.cumsum() - sizes
        at = (recording.starts[recorded] - starts).repeat(sizes) + np.arange(sizes.sum())
        # Tied values are spread at random over the places that they share.
        places = recording.below.take(at) + recording.tied.take(at) * random.random(len(at))
        raised = odds_ratios.repeat(sizes, axis=1) * places
        moved = count * raised / (raised + (count - places))
        values = recording.ordered.take(moved.astype(np.intp), mode="clip")
        responses: Floats = np.add.reduceat(values, starts, axis=1) / sizes
        return responses
