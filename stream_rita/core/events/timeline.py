"""Applies control commands, and tracks the settings, the open period, pause and end."""

from collections import Counter
from typing import NamedTuple

import msgspec

from stream_rita.core.events import fields
from stream_rita.core.events.commands import (
    Boundary,
    Command,
    End,
    Forget,
    Override,
    Pause,
    Resume,
    Settings,
    decode_command,
)
from stream_rita.core.events.decoding import unknown_arm
from stream_rita.core.events.fields import Problem, Refused
from stream_rita.core.mapping.source import Source
from stream_rita.core.records import Record
from stream_rita.core.settings import BEST, Experiment

CLOCK_SLACK_S = 300


class Close(NamedTuple):
    """A boundary that was accepted."""

    period: int
    time_s: float
    discard: bool


class Timeline(msgspec.Struct):
    """What follows from `.control` alone, so it is the same on every shard."""

    experiment: Experiment  # The settings in force.
    source: Source | None = None  # The relay's mapping in force.
    recorded: Settings | None = None  # The latest settings, which may be waiting for the next boundary.
    first_settings: Experiment | None = None  # Those that a recovery from period 1 starts with.
    fingerprints: list[int] = []  # Of all the settings ever recorded.
    began_s: float | None = None  # The time of the first command.
    period: int = 1  # The open one.
    boundary_s: float | None = None  # When the last one closed.
    paused: bool = False
    ended: str | None = None  # An arm, or "best".
    discarded: int = 0  # The last period that was discarded.
    commands: dict[str, int] = {}  # How many were applied, repeats and rejected.

    @property
    def coming(self) -> Experiment | None:
        """The experiment's settings from the next boundary, if they differ from those in force."""
        latest = self.recorded.experiment if self.recorded else self.experiment
        return None if latest == self.experiment else latest

    def accept(self, record: Record) -> Close | Override | End | Forget | Problem | None:
        """Takes the next `.control` record, and returns what is left for the shards to do about it."""
        if record.stamped:
            self.began_s = self.began_s or record.timestamp_ms / 1000
        try:
            effect = self._apply(decode_command(record.value), record)
        except Refused as refused:
            self._count("rejected")
            return refused.problem
        self._count("repeat" if isinstance(effect, Boundary) else "applied")
        return None if isinstance(effect, Boundary) else effect

    def _count(self, fate: str) -> None:
        self.commands = dict(Counter(self.commands) + Counter([fate]))

    def _apply(self, command: Command, record: Record) -> Close | Boundary | Override | End | Forget | None:
        match command:
            case Boundary():
                return self._close(command, record) or command
            case Settings():
                self._record(command)
            case Pause() | Resume():
                self.paused = isinstance(command, Pause)
            case Override(individual, arm):
                return Override(fields.individual_of(individual), None if arm is None else self._arm(arm))
            case End(arm):
                self.ended = BEST if arm == BEST else self._arm(arm)
                return command
            case Forget(individual):
                return Forget(fields.individual_of(individual))
        return None

    def _record(self, settings: Settings) -> None:
        if changes := settings.experiment.fixed_changes(self.experiment):
            raise Refused(Problem("fixed_setting", f"{changes}; start a new experiment instead"))
        self.recorded, self.first_settings = settings, self.first_settings or settings.experiment
        self.fingerprints = sorted(settings.fingerprints.union(self.fingerprints))
        # One mapping replaces another only at a boundary, so that no period mixes two measures.
        if self.source is None or settings.source is None:
            self.source = settings.source

    def _arm(self, arm: str | int) -> str:
        if str(arm) not in self.experiment.arms:
            raise Refused(unknown_arm(self.experiment))
        return str(arm)

    def _close(self, boundary: Boundary, record: Record) -> Close | None:
        """Returns None for a repeat."""
        stamp_s = record.timestamp_ms / 1000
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
        if self.recorded:
            self.experiment, self.source = self.recorded.experiment, self.recorded.source
        self.discarded = self.period if close.discard else self.discarded
        self.period += 1
        if record.stamped or boundary.time is not None:  # A producer's clock may be far ahead.
            self.boundary_s = max(time_s, self.boundary_s or 0)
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
