"""The global rank. Each shard shares a ballot of its sorted responses, and ranks against all of them."""

from typing import Any

import msgspec
import numpy as np

from stream_rita.core import draws
from stream_rita.core.arrays import Array, Floats, Ints, slices
from stream_rita.core.policies.base import Cohort, Policy
from stream_rita.core.state.members import Members

RESPONSE_DECIMALS = 9  # Enough for any score, and few enough that floating-point error breaks no tie.
_CHUNK = 65_536


class Ballot(msgspec.Struct, array_like=True):
    """One shard's part in a period's ranking. It names nobody."""

    scores: list[bytes]  # For each arm, sorted float64.
    sample: bytes  # Rows of `_sample_layout`.


def _sample_layout(policy: Policy) -> np.dtype[Any]:
    return np.dtype([("ticket", "<u8"), ("arm", "u1"), ("score", "<f8"), *policy.columns()])


def responses_of(totals: Floats, counts: Ints, measure: str) -> Floats:
    responses = totals / counts if measure == "mean" else totals
    rounded: Floats = np.round(responses, RESPONSE_DECIMALS) + 0.0  # Adding zero turns -0.0 into 0.0.
    return rounded


def cast_ballot(
    members: Members, policy: Policy, period: int, rows: Ints, arms: Ints, scores: Floats
) -> Ballot:
    """`arms` are positions among the arms on offer."""
    sample = np.empty(min(len(rows), policy.sample_size), _sample_layout(policy))
    if len(sample):
        # The lowest tickets overall are among each shard's lowest, however the shards are cut.
        tickets = draws.mix(members["seed"][rows], draws.SAMPLE_DRAW + period)
        chosen = np.argpartition(tickets, len(sample) - 1)[: len(sample)]
        sample["ticket"], sample["arm"], sample["score"] = tickets[chosen], arms[chosen], scores[chosen]
        for name, column in members.gather(policy.memory_fields, rows[chosen]).items():
            sample[name] = column
    by_arm = [np.sort(scores.compress(arms == arm)) for arm in range(len(policy.experiment.arms))]
    return Ballot([part.astype("<f8", copy=False).tobytes() for part in by_arm], sample.tobytes())


class Pool:
    """Every shard's ballots, merged into an order that does not depend on the shards."""

    def __init__(self, ballots: list[Ballot]) -> None:
        self._ballots = ballots
        parts = zip(*(ballot.scores for ballot in ballots), strict=True)
        self.by_arm = [_merged([np.frombuffer(part, "<f8") for part in arm]) for arm in parts]
        self.scores = _merged(self.by_arm)

    def ranks(self, scores: Floats) -> Floats:
        """Average ranks as shares of the pool, for scores that are in it."""
        # Searching in sorted order walks the pool once, where random order would miss the cache each time.
        order, ranks = np.argsort(scores), np.empty(len(scores))
        for part in slices(len(order), _CHUNK):
            ordered = scores[order[part]]
            below, through = (np.searchsorted(self.scores, ordered, side) for side in ("left", "right"))
            ranks[order[part]] = (below + 1 + through) / (2 * len(self.scores))
        return ranks

    def tied(self) -> int:
        """How many share their score with someone else."""
        same = self.scores[1:] == self.scores[:-1]
        return int(np.count_nonzero(np.append(same, False) | np.append(False, same)))

    def sample(self, policy: Policy, period: int) -> Cohort:
        rows: Array = np.frombuffer(
            b"".join(ballot.sample for ballot in self._ballots), _sample_layout(policy)
        )
        rows = rows[np.argsort(rows["ticket"])[: policy.sample_size]]
        memory = {column[0]: rows[column[0]].copy() for column in policy.columns()}
        scores = rows["score"].copy()
        return Cohort(period, rows["arm"].copy(), scores, self.ranks(scores), memory)


def _merged(parts: list[Floats]) -> Floats:
    return parts[0] if len(parts) == 1 else np.sort(np.concatenate(parts))
