"""Applies control commands, and tracks the settings and where each experiment stands."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import tee
from typing import NamedTuple, Self

import msgspec
from msgspec.structs import replace

from stream_rita.core.events import fields
from stream_rita.core.events.commands import (
    ALL,
    Boundary,
    Command,
    End,
    Forget,
    Off,
    On,
    Override,
    Pause,
    Resume,
    Settings,
    decode_command,
)
from stream_rita.core.events.fields import Problem, Refused
from stream_rita.core.events.layers import reserve
from stream_rita.core.events.lifecycle import Lifecycle, refusal
from stream_rita.core.mapping.source import Source
from stream_rita.core.project import Project
from stream_rita.core.records import Record
from stream_rita.core.settings import BEST, VALUE, Experiment, Metric, Schedule

CLOCK_SLACK_S = 300
MOST_EXPERIMENTS_EVER = 5_000  # The timeline keeps the name and the last settings of each removed one.


class Close(NamedTuple):
    """A period of one experiment that a boundary closes."""

    experiment: str
    period: int
    time_s: float
    discard: bool


# What the shards must do after a command. An empty list means that a boundary was a repeat.
Effect = list[Close] | Override | End | Forget | None


class Timeline(msgspec.Struct):
    """Holds the settings and each experiment's lifecycle. Only `.control` changes it, so all shards agree.

    Its lists and dicts are replaced and never changed in place, so a shallow copy stays as it is.
    """

    first_settings: Settings  # The settings before any command.
    recorded: Settings | None = None  # The latest. Parts of them may be waiting for a boundary.
    metrics: dict[str, Metric] = {}  # Those in force.
    former_metrics: dict[str, Metric] = {}  # Those that were removed. The history still has their totals.
    source: Source | None = None  # The relay's mapping in force.
    lifecycles: dict[str, Lifecycle] = {}  # In the order in which they were added, with the removed ones.
    fingerprints: list[int] = []  # Hashes of all the settings ever recorded, to recognise an earlier file.
    began_s: float | None = None  # The time of the first command.
    commands: dict[str, int] = {}  # How many were applied, repeats and rejected.

    @classmethod
    def at_start(cls, first_settings: Settings) -> Self:
        """The timeline before any command.

        Layers may be overfull here, because a file does not say which of its experiments have ended.
        """
        timeline = cls(first_settings)
        timeline._adopt(first_settings, None, layers_must_fit=False)
        return timeline

    @property
    def project(self) -> Project:
        """The latest settings. Each lifecycle has those in force for its experiment."""
        return (self.recorded or self.first_settings).project

    @property
    def live(self) -> list[Lifecycle]:
        return [lifecycle for lifecycle in self.lifecycles.values() if not lifecycle.removed]

    @property
    def in_force(self) -> Settings:
        """The latest settings, without the changes that wait for a boundary."""
        tables = {"metrics": self.metrics, "experiments": {each.name: each.experiment for each in self.live}}
        return replace(
            self.recorded or self.first_settings,
            project=self.project.model_copy(update=tables),
            source=self.source,
        )

    def of(self, experiment: str | None, removed_too: bool = False) -> Lifecycle:
        """Raises Refused unless the project has this experiment. None is the one with the project's name."""
        name = self.project.name if experiment is None else experiment
        if (lifecycle := self.lifecycles.get(name)) and (removed_too or not lifecycle.removed):
            return lifecycle
        raise unknown_experiment(name, list(self.project.experiments), named=experiment is not None)

    def coming(self, lifecycle: Lifecycle) -> Experiment | None:
        """The experiment's settings from its next boundary, if they differ from those in force."""
        latest = lifecycle.at_boundary(self.project.experiments[lifecycle.name])
        return None if latest == lifecycle.experiment else latest

    def schedule_of(self, lifecycle: Lifecycle) -> Schedule | None:
        return lifecycle.experiment.schedule or (self.recorded.schedule if self.recorded else None)

    def planned(self, settings: Settings) -> Settings:
        """These settings with every layer's ranges, ready to be recorded.

        Raises Refused if they cannot be.
        """
        after = replace(self)
        after._adopt(settings, None)
        ranges = {each.name: each.ranges for each in after.live if each.ended is None}
        settings = replace(settings, ranges=ranges)
        decode_command(settings.encode())  # Checks the limits on a record, as every reader will.
        return settings

    def accept(self, record: Record) -> Effect | Problem:
        """Applies the next `.control` record, or returns why it is rejected."""
        if self.began_s is None and record.stamped:
            self.began_s = record.timestamp_ms / 1000
        try:
            effect = self._apply(decode_command(record.value), record)
        except Refused as refused:
            self._count("rejected")
            return refused.problem
        self._count("repeat" if effect == [] else "applied")
        return effect

    def after(self, command: Command) -> Self:
        """The timeline as it would be after this command. Raises Refused if a worker would reject it."""
        after = replace(self)
        after._apply(decode_command(payload := command.encode()), Record(0, 0, 0, payload))
        return after

    def _count(self, fate: str) -> None:
        self.commands = self.commands | {fate: self.commands.get(fate, 0) + 1}

    def _put(self, *lifecycles: Lifecycle) -> None:
        self.lifecycles = self.lifecycles | {lifecycle.name: lifecycle for lifecycle in lifecycles}

    def _apply(self, command: Command, record: Record) -> Effect:
        time_s = record.timestamp_ms / 1000
        match command:
            case Boundary():
                return self._close(command, record)
            case Settings():
                self._adopt(command, record)
                self.recorded = command
                self.fingerprints = sorted(command.fingerprints.union(self.fingerprints))
                return None
            case Forget(individual):
                return Forget(fields.individual_of(individual))
        lifecycle = self.of(command.experiment)
        match command:
            case Pause() | Resume() if lifecycle.paused != (paused := isinstance(command, Pause)):
                self._put(replace(lifecycle, paused=paused).noting(time_s, "pause" if paused else "resume"))
            case Off(why=why) if not lifecycle.is_off:
                self._put(replace(lifecycle, off_s=time_s).noting(time_s, "off", new=why))
            case On() if lifecycle.off_s is not None:
                self._put(lifecycle.switched_on(lifecycle.off_s, time_s))
            case Override(individual, arm):
                return Override(
                    fields.individual_of(individual),
                    None if arm is None else _offered(lifecycle, arm),
                    lifecycle.name,
                )
            case End(arm):
                ended = BEST if arm == BEST else _offered(lifecycle, arm)
                self._put(replace(lifecycle, ended=ended).noting(time_s, "end", lifecycle.ended, ended))
                return End(ended, lifecycle.name)
        return None

    def _adopt(self, settings: Settings, record: Record | None, layers_must_fit: bool = True) -> None:
        """Applies the settings that do not wait for a boundary. It changes nothing if it raises."""
        project, time_s = settings.project, record.timestamp_ms / 1000 if record else 0.0
        every_metric = self.former_metrics | self.project.metrics
        if changes := project.fixed_changes(self.project.model_copy(update={"metrics": every_metric})):
            raise Refused(Problem("fixed_setting", f"{changes}; put it back, or use a new name"))
        if settings.source and (unmapped := settings.source.unmapped_attribute(project)):
            raise refusal(unmapped)
        changed, ranges = [], reserve(settings, self.lifecycles, layers_must_fit)
        for lifecycle in self.live:
            if lifecycle.name not in project.experiments:
                if lifecycle.ended is None:
                    raise refusal(
                        f"{lifecycle.name} is missing, and has not ended; put it back, or run "
                        f"`stream-rita end --arm ARM --experiment {lifecycle.name}` first"
                    )
                changed.append(replace(lifecycle, removed=True).noting(time_s, "remove"))
        number = len(self.lifecycles)
        for name, experiment in project.experiments.items():
            if (before := self.lifecycles.get(name)) is None:
                after, number = Lifecycle.new(number, experiment), number + 1
            elif before.removed:
                raise refusal(
                    f"an experiment called {name} was removed, and its report keeps that name; use another"
                )
            else:
                after = before.at_once(experiment, self.project.experiments[name], time_s)
            began_s = after.began_s or (time_s if record and record.stamped else None)
            changed.append(replace(after, ranges=ranges.get(name, after.ranges), began_s=began_s))
        if number > MOST_EXPERIMENTS_EVER:
            raise refusal(
                f"a project has at most {MOST_EXPERIMENTS_EVER:,} experiments in its life; start a "
                f"new project"
            )
        self._put(*(each for each in changed if each != self.lifecycles.get(each.name)))
        self.former_metrics = {key: each for key, each in every_metric.items() if key not in project.metrics}
        # In the short form, a new `range` waits for the experiment's boundary. Any other metric may belong to
        # several experiments with different boundaries, so it changes at once.
        waits = VALUE in self.metrics and VALUE in project.metrics and project.name in project.experiments
        self.metrics = project.metrics | ({VALUE: self.metrics[VALUE]} if waits else {})
        # The mapping of an existing metric changes only at a boundary, so that no period mixes two meanings.
        if record and self.source and settings.source:
            self.source = self.source.with_additions(settings.source)
        elif record:
            self.source = settings.source

    def _close(self, boundary: Boundary, record: Record) -> list[Close]:
        stamp_s = record.timestamp_ms / 1000
        time_s = stamp_s if boundary.time is None else fields.seconds_of(boundary.time)
        closing = []
        for lifecycle, period in self._meant_by(boundary):
            last_s = lifecycle.boundary_s
            time_has_passed = boundary.time is not None and last_s is not None and time_s <= last_s
            if time_has_passed or (period is not None and period < lifecycle.period):
                continue  # It is a repeat.
            if period is not None and period > lifecycle.period:
                detail = f"`period` is beyond the open one; send {lifecycle.period}, or leave it out"
                raise Refused(Problem("future_period", detail))
            closing.append(lifecycle)
        if closing and time_s > stamp_s + CLOCK_SLACK_S:
            detail = (
                "`time` is over five minutes ahead of the broker's clock; send the boundary when it is due"
            )
            raise Refused(Problem("future_time", detail))
        closes, opened = [], []
        for lifecycle in closing:
            closes.append(Close(lifecycle.name, lifecycle.period, time_s, bool(boundary.discard)))
            if boundary.discard:
                lifecycle = replace(lifecycle, discarded=lifecycle.period)
            # A producer's timestamp may be far ahead, and would then make later boundaries look like repeats.
            if record.stamped or boundary.time is not None:
                lifecycle = replace(lifecycle, boundary_s=max(time_s, lifecycle.boundary_s or 0))
            opened.append(lifecycle.next_period(self.project.experiments[lifecycle.name], time_s))
            if lifecycle.name == self.project.name:
                self.metrics = self.project.metrics
        self._put(*opened)
        if closes and self.source and self.recorded and (latest := self.recorded.source) != self.source:
            # A metric's new mapping waits for the boundary of an experiment that uses it.
            in_use = _metrics_of([each for each in self.live if each.ended is None])
            self.source = latest and latest.keeping(self.source, in_use - _metrics_of(closing))
        return closes

    def _meant_by(self, boundary: Boundary) -> list[tuple[Lifecycle, int | None]]:
        """The experiments that a boundary names, each with the period that it gives for it, if any."""
        if boundary.periods is None and boundary.experiment != ALL:
            return [(self.of(boundary.experiment), boundary.period)]
        if boundary.period is not None:
            detail = (
                "`period` cannot go with several experiments, as each counts its own; send `time` instead"
            )
            raise Refused(Problem("invalid_field", detail))
        if boundary.periods is None:
            return [(lifecycle, None) for lifecycle in self.live]
        named = [(self.of(name, removed_too=True), period) for name, period in boundary.periods.items()]
        return [(lifecycle, period) for lifecycle, period in named if not lifecycle.removed]


def unknown_experiment(name: str, known: list[str], named: bool) -> Refused:
    some = ", ".join(known[:10]) + ", ..." * (len(known) > 10) if known else "it has none"
    remedy = "choose one" if named else "name one with `experiment`, or with --experiment"
    return Refused(
        Problem("unknown_experiment", f"the project has no experiment {name[:100]!r}; {remedy} ({some})")
    )


def _metrics_of(lifecycles: list[Lifecycle]) -> set[str]:
    return {name for each in lifecycles for name in (each.experiment.metric, *each.experiment.guardrails)}


def _offered(lifecycle: Lifecycle, arm: str | int) -> str:
    if str(arm) not in lifecycle.experiment.arms:
        raise Refused(fields.unknown_arm("arm", lifecycle.experiment.arms))
    return str(arm)


def timeline_of(control: Iterable[Record], unless_recorded: Settings) -> Timeline:
    """Where the project stands after these records, which must begin at the start of `.control`.

    The first settings among them hold from the start, even if other commands were written before them.
    """
    ahead, records = tee(control)
    timeline = next(_timelines_at_start(ahead), None) or Timeline.at_start(unless_recorded)
    del ahead  # Or `tee` would keep every record for it.
    for record in records:
        timeline.accept(record)
    return timeline


def _timelines_at_start(control: Iterable[Record]) -> Iterator[Timeline]:
    for record in control:
        with suppress(Refused):
            if isinstance(command := decode_command(record.value), Settings):
                yield Timeline.at_start(command)
