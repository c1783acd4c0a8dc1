"""What a shard publishes on `.decisions` and `.rejected`. Encoding waits until someone asks for it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import repeat
from typing import Any, ClassVar

import msgspec
import numpy as np

from stream_rita.core.arrays import Array, Floats, Ints, Mask, slices
from stream_rita.core.draws import CERTAIN, mix
from stream_rita.core.events.fields import Problem
from stream_rita.core.events.lifecycle import Lifecycle
from stream_rita.core.formats.history import History
from stream_rita.core.records import Records, Topic
from stream_rita.core.state.members import Reason

ORIGINAL_LIMIT_BYTES = 1024
_DETAIL_LIMIT = 10_000  # Characters. Refused settings can have more to explain than a Kafka record holds.
_CHUNK = 5_000  # Bounds the memory that encoding takes, and keeps it in cache.
_ODD = np.uint64(0x9E3779B97F4A7C15)
_REASONS = np.array([reason.name for reason in Reason], object)
_encode = msgspec.json.Encoder().encode  # Writes NaN as null.

Messages = tuple[Sequence[str | None], list[bytes]]  # Keys and values.


class Previous(msgspec.Struct, gc=False):
    period: int
    arm: str
    probability: float
    response: float | None
    rank: float | None
    outcomes: int


class Decision(msgspec.Struct, gc=False):
    """One record of `.decisions`."""

    individual: str
    period: int
    arm: str
    probability: float
    probabilities: dict[str, float]
    reason: str
    switched: bool
    previous: Previous | None
    experiment: str = ""  # Format 1 had none.


class Rejection(msgspec.Struct, gc=False):
    """One record of `.rejected`."""

    reason: str
    detail: str
    topic: str
    partition: int
    offset: int
    original: str | None


def ppm_of(ppm: Ints, arms: Ints) -> Ints:
    """Each row's probability of its own arm, in parts per million."""
    own: Ints = ppm.take(np.arange(len(arms)) * ppm.shape[1] + arms)
    return own


def probabilities_by_arm(lifecycle: Lifecycle, ppm: list[int]) -> dict[str, float]:
    """Of the arms on offer, and of any removed arm that the draw could have given. They add up to 1."""
    ids = dict.fromkeys([*lifecycle.offered, *(arm for arm, share in enumerate(ppm) if share)])
    return {lifecycle.offers[arm].name: ppm[arm] / CERTAIN for arm in ids}


@cache
def _probabilities_type(arm_names: tuple[str, ...]) -> Any:
    """Encodes like a dict from arm to probability, and is three times quicker to build."""
    if any(_encode(name)[1:-1] != name.encode() for name in arm_names):  # msgspec refuses such field names.
        return lambda *row: dict(zip(arm_names, row, strict=True))
    names = {f"arm{number}": name for number, name in enumerate(arm_names)}
    return msgspec.defstruct("Probabilities", list(names), rename=names, gc=False)


@dataclass(frozen=True)
class Responses:
    """The closed period behind some decisions."""

    arms: Ints
    ppm: Ints  # Of the arm they were on.
    responses: Floats  # NaN if discarded.
    ranks: Floats  # NaN if not ranked.
    outcomes: Ints


@dataclass(frozen=True)
class Decisions:
    """Decisions that hold from one period, in columns, with at most one for each individual."""

    topic: ClassVar[Topic] = "decisions"

    lifecycle: Lifecycle
    slots: Ints  # As they were when the decisions were made.
    individuals: Array
    serials: Array
    seeds: Array
    arms: Ints
    ppm: Ints
    reasons: Ints
    switched: Mask
    previous: Responses | None = None
    entered: bool = True  # False for an outsider's override, which the history leaves out.

    def __len__(self) -> int:
        return len(self.slots)

    @property
    def period(self) -> int:
        return self.lifecycle.period

    @property
    def history(self) -> History:
        columns = {"serial": self.serials, "arm": self.arms, "reason": self.reasons, "ppm": self.ppm}
        kept = columns if self.entered else {name: column[:0] for name, column in columns.items()}
        return History.of_decisions(self.lifecycle.name, self.period, kept)

    def digest(self) -> int:
        """A hash of all that is published. It is a sum, so the order and grouping of rows do not matter."""
        columns: list[Array] = [self.arms, self.reasons, self.switched, *self.ppm.T]
        if past := self.previous:
            # Processors disagree on the bits of a NaN.
            floats = (np.where(np.isnan(column), np.inf, column) for column in (past.responses, past.ranks))
            columns += [past.arms, past.ppm, past.outcomes, *(column.view(np.uint64) for column in floats)]
        folded = self.seeds + np.uint64(self.lifecycle.number)
        for column in columns:
            folded = (folded ^ folded >> 29) * _ODD + column.astype(np.uint64, copy=False)
        return int(mix(folded, self.period).sum())

    def encode(self) -> Iterator[Messages]:
        lifecycle = self.lifecycle
        names = np.array(lifecycle.arm_names, object)
        for part in slices(len(self), _CHUNK):
            individuals, ppm = self.individuals[part].tolist(), self.ppm[part]
            decisions = map(
                Decision,
                individuals,
                repeat(self.period),
                names[self.arms[part]].tolist(),
                (ppm_of(ppm, self.arms[part]) / CERTAIN).tolist(),
                self._probabilities(ppm),
                _REASONS[self.reasons[part]].tolist(),
                self.switched[part].tolist(),
                self._previous(names, part),
                repeat(lifecycle.name),
            )
            yield individuals, list(map(_encode, decisions))

    def _probabilities(self, ppm: Ints) -> Iterator[Any]:
        lifecycle, offered = self.lifecycle, self.lifecycle.offered
        if len(offered) < ppm.shape[1] and np.delete(ppm, offered, axis=1).any():
            return map(probabilities_by_arm, repeat(lifecycle), ppm.tolist())
        return map(_probabilities_type(lifecycle.experiment.arms), *(ppm.T[offered] / CERTAIN).tolist())

    def _previous(self, names: Array, part: slice) -> Iterator[Previous | None]:
        if self.previous is None:
            return repeat(None)
        return map(
            Previous,
            repeat(self.period - 1),
            names[self.previous.arms[part]].tolist(),
            (self.previous.ppm[part] / CERTAIN).tolist(),
            self.previous.responses[part].tolist(),
            self.previous.ranks[part].tolist(),
            self.previous.outcomes[part].tolist(),
        )


@dataclass(frozen=True)
class Rejections:
    topic: ClassVar[Topic] = "rejected"

    sources: list[str]  # The full name of the topic that each came from.
    records: Records
    problems: list[Problem]

    def encode(self) -> Iterator[Messages]:
        for part in slices(len(self.problems), _CHUNK):
            records, problems = self.records[part], self.problems[part]
            rejections = map(
                Rejection,
                [problem.reason for problem in problems],
                [problem.detail[:_DETAIL_LIMIT] for problem in problems],
                self.sources[part],
                records.partitions.tolist(),
                records.offsets.tolist(),
                [value[:ORIGINAL_LIMIT_BYTES].decode(errors="backslashreplace") for value in records.values],
            )
            yield [None] * len(problems), list(map(_encode, rejections))
