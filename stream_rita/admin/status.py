"""Where an experiment stands, from its checkpoints and its topics."""

import time
from collections import Counter

import msgspec

from stream_rita.backends.connection import Connection
from stream_rita.core.closing.summary import FATES, Summary
from stream_rita.core.settings import Experiment


class ShardStatus(msgspec.Struct):
    shard: int
    owner: str | None  # A host.
    period: int | None  # This and the age are None while Redis has no checkpoint.
    checkpoint_age_s: float | None
    lag: int


class Status(msgspec.Struct):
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


def read_status(connection: Connection) -> Status:
    log, timeline, headers = connection.log, connection.timeline(), connection.headers()
    experiment, workers = timeline.experiment, log.workers()
    partitions = range(log.describe(["outcomes"])["outcomes"].partitions)
    starts, ends = log.starts("outcomes", partitions), log.ends("outcomes", partitions)
    owners = {shard: host for host, owned in workers for shard in owned}

    shards, events, rejections, arms = [], Counter[str](), Counter[str](), Counter[str]()
    for number, header in enumerate(headers):
        read_to = starts | (header.position.outcomes if header else {})
        lag = sum(max(0, ends[p] - read_to[p]) for p in partitions[number :: experiment.shards])
        period = header.state.timeline.period if header else None
        age_s = round(max(0.0, time.time() - header.time_s), 1) if header else None
        shards.append(ShardStatus(number, owners.get(number), period, age_s, lag))
        if header:
            events.update(header.state.events)
            rejections.update(header.state.rejections)
            arms.update(dict(zip(experiment.arms, header.state.on_arm, strict=True)))
    # Only its shard can tell that an override is of someone forgotten, so the timeline took it as applied.
    commands = Counter(timeline.commands)
    commands.update(applied=-rejections["forgotten"], rejected=rejections["forgotten"])
    return Status(
        experiment=experiment.name,
        period=timeline.period,
        paused=timeline.paused,
        ended=timeline.ended,
        workers=len(workers),
        enrolled=arms.total(),
        arms={arm: arms[arm] for arm in experiment.arms},
        records=events.total(),
        events={fate: events[fate] for fate in FATES},
        rejections=dict(rejections),
        commands=dict(+commands),
        lag=sum(shard.lag for shard in shards),
        shards=shards,
        last_period=headers[0].state.summary if headers[0] else None,
        settings=experiment,
        coming_settings=timeline.coming,
    )
