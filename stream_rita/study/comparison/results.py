"""What a comparison finds. `simulate --world --json` prints these."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

import msgspec
import numpy as np

from stream_rita.core.settings import Experiment

if TYPE_CHECKING:
    from stream_rita.core.estimates.diagnosis import Association


class Mean(msgspec.Struct):
    """A mean over seeds."""

    mean: float
    error: float | None  # Its standard error. One seed gives none.

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        error = float(np.std(values, ddof=1) / np.sqrt(len(values))) if len(values) > 1 else None
        return cls(float(np.mean(values)), error)

    def side(self, errors: float = 2) -> int:
        """The mean's sign if it is over this many standard errors from zero, and otherwise 0."""
        return int(np.sign(self.mean)) if abs(self.mean) > errors * (self.error or 0) else 0


class Behaviour(msgspec.Struct):
    """What individuals did under one system. All but `mean_response` and `stayed` are per individual."""

    mean_response: Mean
    total: Mean
    responses: Mean
    outcomes: Mean
    stayed: Mean  # The share who had not left by the end.
    skill: Mean


class SystemResult(msgspec.Struct):
    """How one system did. Gain and regret are per individual, over all periods."""

    gain: Mean
    ahead: int  # The seeds in which the gain is positive.
    regret: Mean
    switch_rate: float
    shares: dict[str, float]  # Of all responses, by arm.
    behaviour: Behaviour | None = None  # Only in a world that behaves.


class WorldComparison(msgspec.Struct):
    verdict: str
    individuals: int
    periods: int
    settings: Experiment
    seeds: int
    systems: dict[str, SystemResult]
    regret_floor: float
    average_effects: dict[str, Mean] | None = None  # From the first seed's longitudinal RCT.
    diagnosis: "list[Association] | None" = None  # Of the policy's last arms in the first seed.
