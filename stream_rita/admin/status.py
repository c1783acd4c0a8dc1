"""Gathers an experiment's status from its checkpoints, its topics and the relay's position."""

import time
from collections import Counter

import msgspec

from stream_rita.backends.connection import Connection
from stream_rita.backends.kafka import KafkaLog, relay_position
from stream_rita.backends.kafka.clients import Denied
from stream_rita.core.closing.summary import Summary, listed_fates
from stream_rita.core.events.commands import Change
from stream_rita.core.mapping.source import Source
from stream_rita.core.settings import Experiment


class ShardStatus(msgspec.Struct):
    shard: int
    owner: str | None  # The host of the worker that runs it.
    period: int | None  # This and the age are None while Redis has no checkpoint.
    checkpoint_age_s: float | None
    lag: int


class RelayStatus(msgspec.Struct):
    topic: str
    lag: int | None = None  # Offsets of the app's topic past the relay's position.
    events: dict[str, int] = {}  # By fate, since the relay began.
    rejections: dict[str, int] = {}
    problem: str | None = None  # Why there is no lag to show, as a sentence.


class Status(msgspec.Struct):
    """What `status --json` prints."""

    experiment: str
    period: int
    paused: bool
    ended: str | None
    workers: int
    enrolled: int
    arms: dict[str, int]
    records: int  # The sum of `events`.
    events: dict[str, int]
    rejections: dict[str, int]
    commands: dict[str, int]
    lag: int  # Offsets of `.outcomes` past the checkpoints.
    shards: list[ShardStatus]
    last_period: Summary | None
    settings: Experiment
    coming_settings: Experiment | None
    relay: RelayStatus | None  # None while no mapping is recorded.
    mapping: Source | None
    coming_changes: list[Change]  # Every setting that changes at the next boundary.
    retention_days: float | str | None  # None if the topics keep the retention that they had.


def read_status(connection: Connection, name: str | None = None) -> Status:
    log, timeline, headers = connection.log, connection.timeline(), connection.headers()
    lifecycle, workers = timeline.of(name), log.workers()
    experiment = lifecycle.experiment
    partitions = range(log.describe(["outcomes"])["outcomes"].partitions)
    starts, ends = log.starts("outcomes", partitions), log.ends("outcomes", partitions)
    owners = {shard: host for host, owned in workers for shard in owned}

    shards, events, rejections, arms = [], Counter[str](), Counter[str](), Counter[str]()
    for number, header in enumerate(headers):
        read_to = starts | (header.position.outcomes if header else {})
        lag = sum(max(0, ends[p] - read_to[p]) for p in partitions[number :: experiment.shards])
        period = (
            stored.period
            if header and (stored := header.state.timeline.lifecycles.get(lifecycle.name))
            else None
        )
        age_s = round(max(0.0, time.time() - header.time_s), 1) if header else None
        shards.append(ShardStatus(number, owners.get(number), period, age_s, lag))
        if header:
            rejections.update(header.state.rejections)
        if header and (own := header.state.experiments.get(lifecycle.name)):
            events.update(header.state.fates(lifecycle.name))
            arms.update(dict(zip(lifecycle.arm_names, own.on_arm, strict=False)))
    # The timeline counts an override of someone forgotten as applied, because only their shard knows.
    commands = Counter(timeline.commands)
    commands.update(applied=-rejections["forgotten"], rejected=rejections["forgotten"])
    recorded = timeline.recorded or timeline.first_settings
    first = headers[0].state.experiments.get(lifecycle.name) if headers[0] else None
    return Status(
        experiment=experiment.name,
        period=lifecycle.period,
        paused=lifecycle.paused,
        ended=lifecycle.ended,
        workers=len(workers),
        enrolled=arms.total(),
        arms={arm: arms[arm] for arm in experiment.arms},
        records=events.total(),
        events=listed_fates(events),
        rejections=dict(rejections),
        commands=dict(+commands),
        lag=sum(shard.lag for shard in shards),
        shards=shards,
        last_period=first.summary if first else None,
        settings=experiment,
        coming_settings=timeline.coming(lifecycle),
        relay=_relay_status(log, timeline.source.topic) if timeline.source else None,
        mapping=timeline.source,
        coming_changes=recorded.changes_from(timeline.in_force),
        retention_days=recorded.retention_days,
    )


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
