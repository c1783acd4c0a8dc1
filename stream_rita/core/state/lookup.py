"""Answers "which arm?" from what Redis holds, and from nothing else."""

import struct
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from stream_rita.core.arrays import Ints
from stream_rita.core.draws import CERTAIN
from stream_rita.core.errors import RitaError
from stream_rita.core.events.lifecycle import Lifecycle
from stream_rita.core.events.timeline import unknown_experiment
from stream_rita.core.formats import format1
from stream_rita.core.formats.checkpoint import CUT_SHORT
from stream_rita.core.formats.directory import Directory, Notice
from stream_rita.core.formats.outputs import ppm_of
from stream_rita.core.formats.packing import FORMAT_VERSION, check_version
from stream_rita.core.state.gate import CAUSES, INSIDE, Attributes, Gate, decoded_attributes
from stream_rita.core.state.members import Reason

_REASONS = [reason.name for reason in Reason]
# As `checkpoint.HEAD` and `checkpoint.CURRENT`. For one record, `struct` is many times quicker than numpy.
_HEAD, _CURRENT = struct.Struct("<BHHQ"), struct.Struct("<HBBII")

Current = tuple[int, int, int, int, int]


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
        arm = super().__new__(cls, name)
        arm.period, arm.probability, arm.reason = period, probability, reason
        return arm

    def __getnewargs__(self) -> tuple[str, int, float | None, str]:  # type: ignore[override]
        return str(self), self.period, self.probability, self.reason

    def __repr__(self) -> str:
        return "Arm({!r}, period={}, probability={}, reason={!r})".format(*self.__getnewargs__())


class ArmReader:
    """Holds a directory as tables, and reads arms from records in any released format.

    Building one is slow, so keep it until the directory or the notice changes.
    """

    def __init__(self, directory: Directory, notice: Notice) -> None:
        self.directory, self._lifecycles = directory, directory.lifecycles
        self._rows = {lifecycle.name: row for row, lifecycle in enumerate(self._lifecycles)}
        favourites = [notice.favourites.get(each.number, each.default_arm) for each in self._lifecycles]
        self._gate = Gate(directory.salt, self._lifecycles, favourites, notice.learned)
        # By id. An arm that was removed has None, for a record that no worker has drawn again yet.
        self._names = [
            [None if offer.removed_in else offer.name for offer in each.offers] for each in self._lifecycles
        ]
        self._off = [lifecycle.is_off for lifecycle in self._lifecycles]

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
        rows: Sequence[Sequence[int]],
        contexts: Sequence[Attributes | None],
    ) -> list[list[Arm]]:
        """For each individual, their arm in each experiment of their `rows`.

        A context is their attributes now.
        """
        answers: list[list[Arm]] = []
        asking: list[tuple[int, int, int]] = []  # Those without a current decision: who, which answer, row.
        stored: list[bytes] = []
        for who, (record, wanted) in enumerate(zip(records, rows, strict=True)):
            currents, attributes = _read(record) if record else ({}, b"")
            stored.append(attributes)
            answers.append(own := [])
            for row in wanted:
                lifecycle = self._lifecycles[row]
                if self._off[row]:
                    own.append(_default(lifecycle, "off"))
                elif (current := currents.get(lifecycle.number)) is None:
                    asking.append((who, len(own), row))
                    own.append(_PENDING)
                elif (name := self._names[row][current[1]]) is None:
                    own.append(_default(lifecycle, "removed"))
                else:
                    own.append(Arm(name, current[3], current[4] / CERTAIN, _REASONS[current[2]]))
        if asking:
            whose, _, which = np.array(asking).T

            def attributes_of(pairs: Ints) -> list[Attributes]:
                askers = whose[pairs].tolist()
                merged = {who: _merged(stored[who], contexts[who]) for who in set(askers)}
                return [merged[who] for who in askers]

            names = np.fromiter(individuals, object, len(individuals))[whose]
            causes, firsts = (
                self._gate.causes(which, names, attributes_of),
                self._gate.firsts(which, names, attributes_of),
            )
            columns = (causes, firsts.arms, ppm_of(firsts.ppm, firsts.arms), firsts.reasons)
            for (who, place, row), cause, arm, ppm, reason in zip(
                asking, *(each.tolist() for each in columns), strict=True
            ):
                lifecycle = self._lifecycles[row]
                answers[who][place] = (
                    Arm(lifecycle.offers[arm].name, lifecycle.period, ppm / CERTAIN, _REASONS[reason])
                    if cause == INSIDE
                    else _default(lifecycle, CAUSES[cause])
                )
        return answers


_PENDING = Arm("", 0, None, "")


def _default(lifecycle: Lifecycle, reason: str) -> Arm:
    return Arm(lifecycle.experiment.default_arm, lifecycle.period, None, reason)


def _merged(stored: bytes, context: Attributes | None) -> Attributes:
    """A null in the context leaves the stored attribute, as it does in an event."""
    given = {key: value for key, value in (context or {}).items() if value is not None}
    return {**decoded_attributes(stored), **given}


def _read(record: bytes) -> tuple[dict[int, Current], bytes]:
    """The current decisions by their experiment's number, and the attributes."""
    check_version(record[0], "A record in Redis")
    try:
        if record[0] < FORMAT_VERSION:
            return {0: format1.current_of(record)}, b""
        _, front, count, _ = _HEAD.unpack_from(record)
        end = _HEAD.size + count * _CURRENT.size
        if len(record) >= front >= end:
            return {each[0]: each for each in _CURRENT.iter_unpack(record[_HEAD.size : end])}, record[
                end:front
            ]
    except struct.error:
        pass
    raise RitaError(CUT_SHORT)
