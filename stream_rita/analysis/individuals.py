"""The individuals of an export. This is the only part of it that knows how a shard holds them."""

import copy
from collections.abc import Iterator

import numpy as np

from stream_rita.backends.inbox import read_batches
from stream_rita.backends.ports import Log
from stream_rita.core import draws
from stream_rita.core.arrays import Columns
from stream_rita.core.events.commands import Forget
from stream_rita.core.events.decoding import decode_events
from stream_rita.core.records import Records, Topic
from stream_rita.core.shard import Shard
from stream_rita.core.state.index import NO_ROW
from stream_rita.replica.together import OnProgress, Recovered

_CHUNK = 50_000


def roster(shards: list[Shard]) -> Columns:
    """Everyone's `individual`, `serial` and `first_period`."""
    return {
        name: np.concatenate([shard.population[name][: len(shard.population)] for shard in shards])
        for name in ("individual", "serial", "first_period")
    }


def individual_rows(shard: Shard) -> Iterator[Columns]:
    """The shard's part of the table of individuals."""
    population, experiment = shard.population, shard.experiment
    arms, groups = np.array(experiment.arms, object), np.array(["policy", "holdout"], object)
    attributes = np.full(len(population), "{}", object)
    attributes[list(population.attributes)] = list(map(bytes.decode, population.attributes.values()))
    for start in range(0, len(population), _CHUNK):
        rows = slice(start, min(start + _CHUNK, len(population)))
        seeds, last_periods = population["seed"][rows], population["last_period"][rows]
        yield {
            "individual": population["individual"][rows],
            "group": groups[draws.held_out(seeds, experiment.holdout).astype(int)],
            "first_arm": arms[draws.first_arms(seeds, len(arms))],
            "arm": arms[population["arm"][rows]],
            "first_period": population["first_period"][rows],
            "last_period": np.where(last_periods > 0, last_periods, np.nan),
            "total": population["lifetime_total"][rows],
            "outcomes": population["lifetime_count"][rows],
            "uncredited": population["lifetime_uncredited"][rows],
            "attributes": attributes[rows],
        }


def remove_forgotten(log: Log, recovered: list[Recovered], on_progress: OnProgress) -> None:
    """Removes those whom Kafka has been asked to forget, even if no worker has read the request yet."""
    forgotten = list({name for each in recovered for name in _forgotten_since(log, each, on_progress)})
    for shard, _ in recovered if forgotten else ():
        rows = shard.population.find(forgotten)
        shard.population.remove(rows[rows != NO_ROW].tolist())


def _forgotten_since(log: Log, recovered: Recovered, on_progress: OnProgress) -> Iterator[str]:
    def unread(topic: Topic, offsets: dict[int, int]) -> Iterator[Records]:
        ends, done = log.ends(topic, offsets), 0
        for records in read_batches(log, topic, offsets, ends):
            done += len(records)
            on_progress("Looking for requests to forget", done, sum(ends.values()) - sum(offsets.values()))
            if len(records):
                yield records

    shard, position = recovered
    ahead = copy.copy(shard.timeline)
    for records in unread("control", {0: position.control}):
        effects = map(ahead.accept, records.rows())
        yield from (str(effect.individual) for effect in effects if isinstance(effect, Forget))
    for records in unread("outcomes", position.outcomes):
        events = decode_events(records.values.tolist(), records.timestamps_ms, shard.experiment)
        yield from (events.individuals[at] for at in events.forgets - events.problems.keys())
