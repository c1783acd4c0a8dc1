"""Gathers a project's status from its checkpoints, its topics and the relay's position."""

import time
from collections import Counter
from collections.abc import Iterable

import msgspec

from stream_rita.backends.connection import Connection
from stream_rita.backends.kafka import KafkaLog, relay_position
from stream_rita.backends.kafka.clients import Denied
from stream_rita.core.closing.summary import Summary, listed_fates
from stream_rita.core.events.commands import Change
from stream_rita.core.events.lifecycle import Lifecycle
from stream_rita.core.events.timeline import Timeline
from stream_rita.core.mapping.source import Source
from stream_rita.core.settings import Experiment
from stream_rita.core.state.counts import ShardState


class ShardStatus(msgspec.Struct):
    shard: int
    owner: str | None  # The host of the worker that runs it.
    period: int | None  # None unless its checkpoint has the experiment that was asked for.
    checkpoint_age_s: float | None  # None while Redis has no checkpoint.
    lag: int


class RelayStatus(msgspec.Struct):
    topic: str
    lag: int | None = None  # Offsets of the app's topic past the relay's position.
    events: dict[str, int] = {}  # By fate, since the relay began.
    rejections: dict[str, int] = {}
    problem: str | None = None  # Why there is no lag to show, as a sentence.


class ExperimentStatus(msgspec.Struct):
    """Holds an experiment's state as of the end of `.control`, and its counts as of the last checkpoints."""

    experiment: str
    period: int
    paused: bool
    ended: str | None
    off: bool
    enrolled: int
    arms: dict[str, int]
    records: int  # The sum of `events`.
    events: dict[str, int]
    outside: dict[str, int]  # The events with the fate `outside`, by cause.
    misexposed: int  # Those among them that named an arm other than the default.
    last_period: Summary | None
    settings: Experiment
    coming_settings: Experiment | None


class Status(msgspec.Struct):
    project: str
    workers: int
    records: int  # Events read from `.outcomes`, where one record may hold a batch of them.
    rejections: dict[str, int]
    commands: dict[str, int]
    lag: int  # Offsets of `.outcomes` past the checkpoints.
    shards: list[ShardStatus]
    relay: RelayStatus | None  # None while no mapping is recorded.
    mapping: Source | None
    coming_changes: list[Change]  # Every setting that changes at the next boundary.
    retention_days: float | str | None  # None if the topics keep the retention that they had.
    experiments: dict[str, ExperimentStatus]


def read_status(connection: Connection, experiment: str | None = None) -> Status:
    """Each shard's `period` is that of `experiment`, or else of the one with the project's name."""
    log, timeline, headers = connection.log, connection.timeline(), connection.headers()
    project, workers = timeline.project, log.workers()
    partitions = range(log.describe(["outcomes"])["outcomes"].partitions)
    starts, ends = log.starts("outcomes", partitions), log.ends("outcomes", partitions)
    owners = {shard: host for host, owned in workers for shard in owned}

    shards = []
    for number, header in enumerate(headers):
        read_to = starts | (header.position.outcomes if header else {})
        lag = sum(max(0, ends[p] - read_to[p]) for p in partitions[number :: project.shards])
        stored = header.state.timeline.lifecycles.get(experiment or project.name) if header else None
        age_s = round(max(0.0, time.time() - header.time_s), 1) if header else None
        shards.append(ShardStatus(number, owners.get(number), stored.period if stored else None, age_s, lag))
    states = [header.state for header in headers if header]
    rejections = _added(state.rejections for state in states)
    # The timeline counts an override of someone forgotten as applied. Only their shard knows that it was not.
    commands = Counter(timeline.commands)
    commands.update(applied=-rejections["forgotten"], rejected=rejections["forgotten"])
    recorded = timeline.recorded or timeline.first_settings
    return Status(
        project=project.name,
        workers=len(workers),
        records=sum(state.records for state in states),
        rejections=dict(rejections),
        commands=dict(+commands),
        lag=sum(shard.lag for shard in shards),
        shards=shards,
        relay=_relay_status(log, timeline.source.topic) if timeline.source else None,
        mapping=timeline.source,
        coming_changes=recorded.changes_from(timeline.in_force),
        retention_days=recorded.retention_days,
        experiments={each.name: _experiment_status(timeline, each, states) for each in timeline.live},
    )


def _experiment_status(
    timeline: Timeline, lifecycle: Lifecycle, states: list[ShardState]
) -> ExperimentStatus:
    name = lifecycle.name
    states = [state for state in states if name in state.experiments]
    parts = [state.experiments[name] for state in states]
    events = _added(state.fates(name) for state in states)
    arms = _added(dict(zip(lifecycle.arm_names, part.on_arm, strict=False)) for part in parts)
    return ExperimentStatus(
        experiment=name,
        period=lifecycle.period,
        paused=lifecycle.paused,
        ended=lifecycle.ended,
        off=lifecycle.is_off,
        enrolled=arms.total(),
        arms={arm: arms[arm] for arm in lifecycle.experiment.arms},
        records=events.total(),
        events=listed_fates(events),
        outside=dict(_added(part.outside for part in parts)),
        misexposed=sum(part.misexposed for part in parts),
        last_period=next((part.summary for part in parts if part.summary), None),
        settings=lifecycle.experiment,
        coming_settings=timeline.coming(lifecycle),
    )


def _added(counts: Iterable[dict[str, int]]) -> Counter[str]:
    return sum(map(Counter, counts), Counter[str]())


def _relay_status(log: KafkaLog, topic: str) -> RelayStatus:
    try:
        found, position = log.describe_named([topic]).get(topic), relay_position.read_position(log, topic)
    except Denied as error:
        return RelayStatus(topic, problem=str(error))
    counts = sum((bookmark.counts for bookmark in position.values()), relay_position.Counts())
    fates = dict.fromkeys(relay_position.FATES, 0) | counts.fates
    status = RelayStatus(topic, None, fates, counts.rejections)
    if not found:
        status.problem = f"Kafka has no topic {topic}. Check source.topic."
    elif not position:
        status.problem = f"No relay has read {topic} yet, so closes wait. Start `stream-rita relay`."
    else:
        read_to = {partition: bookmark.next_offset(found) for partition, bookmark in position.items()}
        ends = log.offsets(topic, range(found.partitions), "end")
        status.lag = sum(max(0, end - read_to.get(partition, 0)) for partition, end in ends.items())
    return status
