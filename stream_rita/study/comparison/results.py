"""What a comparison finds. `simulate --world --json` prints these."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

import msgspec
import numpy as np

from stream_rita.core.settings import Experiment

if TYPE_CHECKING:
    from stream_rita.core.estimates.diagnosis import Association


class Mean(msgspec.Struct):
    mean: float
    error: float | None  # Its standard error. One seed gives none.

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        error = float(np.std(values, ddof=1) / np.sqrt(len(values))) if len(values) > 1 else None
        return cls(float(np.mean(values)), error)


class SystemResult(msgspec.Struct):
    """Gain and regret are per individual, over all periods."""

    gain: Mean
    ahead: int  # The seeds in which the gain is positive.
    regret: Mean
    switch_rate: float
    shares: dict[str, float]  # Of all responses, by arm.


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
