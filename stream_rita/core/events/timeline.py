"""The commands of `.control`, and the course that they set. It is the same on every shard."""

from collections import Counter
from typing import Annotated, NamedTuple

import msgspec

from stream_rita.core.events import fields
from stream_rita.core.events.decoding import unknown_arm
from stream_rita.core.events.fields import Name, Problem, Refused, Time
from stream_rita.core.records import Record
from stream_rita.core.settings import BEST, Experiment, from_plain, to_plain

CLOCK_SLACK_S = 300


class _Command(msgspec.Struct, tag_field="type", tag=str.lower, omit_defaults=True, frozen=True):
    def encode(self) -> bytes:
        return msgspec.json.encode(self, enc_hook=to_plain)


class Boundary(_Command, frozen=True):
    period: Annotated[int, msgspec.Meta(ge=1)] | None = None
    time: Time = None
    discard: bool | None = None


class Settings(_Command, frozen=True):
    experiment: Experiment


class Pause(_Command, frozen=True):
    pass


class Resume(_Command, frozen=True):
    pass


class Override(_Command, frozen=True):
    individual: Name
    arm: str | int | None  # Null clears it. It has no default, so that a misspelt key clears nothing.


class End(_Command, frozen=True):
    arm: str | int


class Forget(_Command, frozen=True):
    individual: Name


Command = Boundary | Settings | Pause | Resume | Override | End | Forget
_decode = msgspec.json.Decoder(Command, dec_hook=from_plain).decode


def decode_command(payload: bytes) -> Command:
    command: Command = fields.decode_one(_decode, payload)
    return command


class Close(NamedTuple):
    """A boundary that was accepted."""

    period: int
    time_s: float
    discard: bool


class Timeline(msgspec.Struct):
    experiment: Experiment  # The settings in force.
    coming: Experiment | None = None  # Those that hold from the next boundary.
    period: int = 1  # The open one.
    boundary_s: float | None = None  # When the last one closed.
    paused: bool = False
    ended: str | None = None  # An arm, or "best".
    discarded: int = 0  # The last period that was discarded.
    commands: dict[str, int] = {}  # How many were applied, repeats and rejected.

    def accept(self, record: Record) -> Close | Override | End | Forget | Problem | None:
        """Takes the next `.control` record, and returns what is left for the shards to do about it."""
        try:
            effect = self._apply(decode_command(record.value), record.timestamp_ms / 1000)
        except Refused as refused:
            self._count("rejected")
            return refused.problem
        self._count("repeat" if isinstance(effect, Boundary) else "applied")
        return None if isinstance(effect, Boundary) else effect

    def _count(self, fate: str) -> None:
        self.commands = dict(Counter(self.commands) + Counter([fate]))

    def _apply(self, command: Command, stamp_s: float) -> Close | Boundary | Override | End | Forget | None:
        match command:
            case Boundary():
                return self._close(command, stamp_s) or command
            case Settings(experiment):
                if changes := experiment.fixed_changes(self.experiment):
                    raise Refused(Problem("fixed_setting", f"{changes}; start a new experiment instead"))
                self.coming = None if experiment == self.experiment else experiment
            case Pause() | Resume():
                self.paused = isinstance(command, Pause)
            case Override(individual, arm):
                return Override(fields.name_of(individual), None if arm is None else self._arm(arm))
            case End(arm):
                self.ended = BEST if arm == BEST else self._arm(arm)
                return command
            case Forget(individual):
                return Forget(fields.name_of(individual))
        return None

    def _arm(self, arm: str | int) -> str:
        if str(arm) not in self.experiment.arms:
            raise Refused(unknown_arm(self.experiment))
        return str(arm)

    def _close(self, boundary: Boundary, stamp_s: float) -> Close | None:
        time_s = stamp_s if boundary.time is None else fields.seconds_of(boundary.time)
        if boundary.period is not None and boundary.period < self.period:
            return None
        if boundary.time is not None and self.boundary_s is not None and time_s <= self.boundary_s:
            return None
        if boundary.period is not None and boundary.period > self.period:
            detail = f"`period` is beyond the open one; send {self.period}, or leave it out"
            raise Refused(Problem("future_period", detail))
        if time_s > stamp_s + CLOCK_SLACK_S:
            detail = (
                "`time` is over five minutes ahead of the broker's clock; send the boundary when it is due"
            )
            raise Refused(Problem("future_time", detail))
        close = Close(self.period, time_s, bool(boundary.discard))
        self.experiment, self.coming = self.coming or self.experiment, None
        self.discarded = self.period if close.discard else self.discarded
        self.period, self.boundary_s = self.period + 1, max(time_s, self.boundary_s or 0)
        return close


def first_settings(control: list[Record]) -> Experiment | None:
    """The settings that hold from the start, even if boundaries were written before them."""
    for record in control:
        try:
            command = decode_command(record.value)
        except Refused:
            continue
        if isinstance(command, Settings):
            return command.experiment
    return None


def timeline_of(control: list[Record], unless_recorded: Experiment) -> Timeline:
    """Where the experiment stands after these records, from the start of `.control`."""
    timeline = Timeline(first_settings(control) or unless_recorded)
    for record in control:
        timeline.accept(record)
    return timeline
