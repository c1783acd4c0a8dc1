"""Works out an individual's arms from their record in Redis, or for a newcomer from the settings."""

import struct
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Self, cast

import numpy as np

from stream_rita.core.arrays import Array, Ints
from stream_rita.core.draws import CERTAIN
from stream_rita.core.errors import RitaError
from stream_rita.core.events.lifecycle import Lifecycle
from stream_rita.core.events.timeline import unknown_experiment
from stream_rita.core.formats import format1
from stream_rita.core.formats.checkpoint import CUT_SHORT
from stream_rita.core.formats.directory import Directory, Notice
from stream_rita.core.formats.outputs import ppm_of
from stream_rita.core.formats.packing import FORMAT_VERSION, check_version
from stream_rita.core.state.gate import CAUSES, INSIDE, Attributes, AttributesOf, Gate, decoded_attributes
from stream_rita.core.state.members import Reason

_REASONS = [reason.name for reason in Reason]
# The layouts of `checkpoint.HEAD` and `checkpoint.CURRENT`. For one record, `struct` is quicker than numpy.
_HEAD, _CURRENT = struct.Struct("<BHHQ"), struct.Struct("<HBBII")

Current = tuple[int, int, int, int, int]  # The experiment's number, the arm's id, reason, period and ppm.


class Arm(str):
    """The name of an individual's arm, so `arm == "B"` works, with the decision that put them on it."""

    __slots__ = ("period", "probability", "reason")

    period: int
    """The first period that the decision holds for."""
    probability: float | None
    """The probability that this arm had. None for the default arm of someone outside, or while it is off."""
    reason: str
    """As on `.decisions`: enrolled, policy, holdout and so on.

    Without a probability: ineligible, traffic, off, or removed until a worker has drawn them a new arm.
    """

    def __new__(cls, name: str, period: int, probability: float | None, reason: str) -> Self:
        arm = str.__new__(cls, name)
        arm.period, arm.probability, arm.reason = period, probability, reason
        return arm

    def __getnewargs__(self) -> tuple[str, int, float | None, str]:  # type: ignore[override]
        return str(self), self.period, self.probability, self.reason

    def __repr__(self) -> str:
        return "Arm({!r}, period={}, probability={}, reason={!r})".format(*self.__getnewargs__())


class ArmReader:
    """Holds a directory's experiments, each at a row, and reads arms from records in any released format.

    Building one is slow, so keep it until the directory or the notice changes.
    """

    def __init__(self, directory: Directory, notice: Notice) -> None:
        self.directory, self._lifecycles = directory, directory.lifecycles
        self._rows = {lifecycle.name: row for row, lifecycle in enumerate(self._lifecycles)}
        favourites = [notice.favourites.get(each.number, each.default_arm) for each in self._lifecycles]
        self._gate = Gate(directory.salt, self._lifecycles, favourites, notice.learned)
        # By id, with None for a removed arm. Records can name one until a worker has drawn them again.
        self._names = [
            [None if offer.removed_in else offer.name for offer in each.offers] for each in self._lifecycles
        ]
        self._off = [_default(each, "off") if each.is_off else None for each in self._lifecycles]

    @property
    def experiments(self) -> list[str]:
        return list(self._rows)

    def rows_of(self, experiments: Iterable[str | None]) -> list[int]:
        """Raises Refused for one that the project does not have. None is the one with the project's name."""
        rows = []
        for given in experiments:
            if (name := self.directory.name if given is None else given) not in self._rows:
                raise unknown_experiment(name, self.experiments, named=given is not None)
            rows.append(self._rows[name])
        return rows

    def arms(
        self,
        individuals: Sequence[str],
        records: Sequence[bytes | None],
        rows: Sequence[int],
        contexts: Sequence[Attributes | None],
    ) -> list[Arm]:
        """The first individual's arm in the experiment of each row, then the second's, and so on.

        A context holds the attributes that came with the lookup. No row may be given twice.
        """
        lifecycles, width = self._lifecycles, len(rows)
        arms = [self._off[row] for row in rows] * len(records)
        wanted = {lifecycles[row].number: (at, row) for at, row in enumerate(rows) if not self._off[row]}
        for who, record in enumerate(records):
            for number, arm, reason, period, ppm in _read(record)[0] if record else ():
                if number in wanted:
                    at, row = wanted[number]
                    arms[who * width + at] = (
                        Arm(name, period, ppm / CERTAIN, _REASONS[reason])
                        if (name := self._names[row][arm])
                        else _default(lifecycles[row], "removed")
                    )
        if undecided := [at for at, arm in enumerate(arms) if arm is None]:
            whose, places = np.divmod(undecided, width)

            @cache
            def attributes(who: int) -> Attributes:
                return _attributes(records[who], contexts[who])

            found = self._first_arms(
                np.array(rows)[places],
                np.fromiter(individuals, object, len(individuals))[whose],
                lambda pairs: list(map(attributes, whose[pairs].tolist())),
            )
            for at, first in zip(undecided, found, strict=True):
                arms[at] = first
        return cast(list[Arm], arms)

    def _first_arms(self, rows: Ints, individuals: Array, attributes_of: AttributesOf) -> list[Arm]:
        """For pairs of a row and someone who has not entered its experiment: what they would get now."""
        lifecycles, drawn = self._lifecycles, list[Arm]()
        causes = self._gate.causes(rows, individuals, attributes_of)
        if len(inside := np.flatnonzero(causes == INSIDE)):
            firsts = self._gate.firsts(
                rows[inside], individuals[inside], lambda pairs: attributes_of(inside[pairs])
            )
            columns = (rows[inside], firsts.arms, ppm_of(firsts.ppm, firsts.arms), firsts.reasons)
            drawn = [
                Arm(lifecycles[row].offers[arm].name, lifecycles[row].period, ppm / CERTAIN, _REASONS[reason])
                for row, arm, ppm, reason in zip(*(each.tolist() for each in columns), strict=True)
            ]
        next_drawn = iter(drawn).__next__
        return [
            next_drawn() if cause == INSIDE else _default(lifecycles[row], CAUSES[cause])
            for row, cause in zip(rows.tolist(), causes.tolist(), strict=True)
        ]


def _default(lifecycle: Lifecycle, reason: str) -> Arm:
    return Arm(lifecycle.experiment.default_arm, lifecycle.period, None, reason)


def _attributes(record: bytes | None, context: Attributes | None) -> Attributes:
    """The context on top of the stored attributes. A null leaves the stored one, as it does in an event."""
    given = {key: value for key, value in (context or {}).items() if value is not None}
    return {**decoded_attributes(_read(record)[1]), **given} if record else given


def _read(record: bytes) -> tuple[Iterable[Current], bytes]:
    """A record's current decisions and its attributes."""
    try:
        if record[0] != FORMAT_VERSION:
            check_version(record[0], "A record in Redis")
            return [format1.current_of(record)], b""
        _, attributes_end, count, _ = _HEAD.unpack_from(record)
        currents_end = _HEAD.size + count * _CURRENT.size
        if len(record) >= attributes_end >= currents_end:
            currents = _CURRENT.iter_unpack(record[_HEAD.size : currents_end])
            return currents, record[currents_end:attributes_end]
    except struct.error:
        pass
    raise RitaError(CUT_SHORT)
