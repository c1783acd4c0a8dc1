"""Answers "which arm?" from what Redis holds, and from nothing else."""

import struct
from typing import Self

from stream_rita.core import draws
from stream_rita.core.errors import RitaError
from stream_rita.core.formats.checkpoint import CUT_SHORT, Notice
from stream_rita.core.formats.outputs import ppm_of
from stream_rita.core.formats.packing import check_version
from stream_rita.core.state.assignment import opening
from stream_rita.core.state.population import Reason

_REASONS = {reason.value: reason.name for reason in Reason}


class Arm(str):
    """The name of an individual's arm, so `arm == "B"` works, with the decision that put them on it."""

    __slots__ = ("period", "probability", "reason")

    period: int
    """The first period that the decision holds for."""
    probability: float
    """The probability that this arm had."""
    reason: str
    """As on `.decisions`: enrolled, policy, holdout, override, and so on."""

    def __new__(cls, name: str, period: int, probability: float, reason: str) -> Self:
        arm = super().__new__(cls, name)
        arm.period, arm.probability, arm.reason = period, probability, reason
        return arm

    def __getnewargs__(self) -> tuple[str, int, float, str]:  # type: ignore[override]
        return str(self), self.period, self.probability, self.reason

    def __repr__(self) -> str:
        return "Arm({!r}, period={}, probability={}, reason={!r})".format(*self.__getnewargs__())


class ArmReader:
    """Reads arms from records in any released format. Make one for each notice, and keep it."""

    def __init__(self, notice: Notice) -> None:
        self._notice = notice
        # `record_layout` begins with the version, arm, reason, period and probabilities.
        self._head = struct.Struct(f"<BBBI{len(notice.experiment.arms)}I")

    def arms(self, individuals: list[str], records: list[bytes | None]) -> list[Arm]:
        unknown = [name for name, record in zip(individuals, records, strict=True) if record is None]
        firsts = iter(self._first_arms(unknown) if unknown else ())
        return [next(firsts) if record is None else self._stored_arm(record) for record in records]

    def _stored_arm(self, record: bytes) -> Arm:
        check_version(record[0], "A record in Redis")
        if len(record) < self._head.size:
            raise RitaError(CUT_SHORT)
        _, arm, reason, period, *ppm = self._head.unpack_from(record)
        return Arm(self._notice.experiment.arms[arm], period, ppm[arm] / draws.CERTAIN, _REASONS[reason])

    def _first_arms(self, individuals: list[str]) -> list[Arm]:
        experiment, period = self._notice.experiment, self._notice.period
        seeds = draws.seeds_of(experiment.salt, individuals)
        arms, ppm, reasons = opening(experiment, self._notice.final_arm, seeds)
        rows = zip(arms.tolist(), ppm_of(ppm, arms).tolist(), reasons.tolist(), strict=True)
        return [
            Arm(experiment.arms[arm], period, chance / draws.CERTAIN, _REASONS[reason])
            for arm, chance, reason in rows
        ]
