"""The individuals of an export. This is the only part of it that knows how a shard holds them."""

import copy
from collections.abc import Iterator

import numpy as np

from stream_rita.backends.inbox import read_batches
from stream_rita.backends.ports import Log
from stream_rita.core.arrays import Columns
from stream_rita.core.events.commands import Forget
from stream_rita.core.events.decoding import decode_events
from stream_rita.core.experiment.part import ExperimentPart
from stream_rita.core.records import Records, Topic
from stream_rita.core.state.index import NO_ROW
from stream_rita.core.state.members import Group
from stream_rita.replica.together import OnProgress, Recovered

_CHUNK = 50_000


def roster(parts: list[ExperimentPart]) -> Columns:
    """Every member's `individual`, `serial` and `first_period`."""
    each = [(part.members, part.entered) for part in parts]
    return {
        "individual": np.concatenate([members.individuals(slots) for members, slots in each]),
        "serial": np.concatenate([members.serials(slots) for members, slots in each]),
        "first_period": np.concatenate([members["first_period"][slots] for members, slots in each]),
    }


def individual_rows(part: ExperimentPart) -> Iterator[Columns]:
    """One shard's part of the table of individuals."""
    members, population, entered = part.members, part.members.population, part.entered
    arms, groups = np.array(part.lifecycle.arm_names, object), np.array([each.name for each in Group], object)
    attributes = np.full(len(population), "{}", object)
    attributes[list(population.attributes)] = list(map(bytes.decode, population.attributes.values()))
    for start in range(0, len(entered), _CHUNK):
        slots = entered[start : start + _CHUNK]
        last_periods = members["last_period"][slots]
        yield {
            "individual": members.individuals(slots),
            "group": groups[members["group"][slots]],
            "first_arm": arms[members["first_arm"][slots]],
            "arm": arms[members["arm"][slots]],
            "first_period": members["first_period"][slots],
            "last_period": np.where(last_periods > 0, last_periods, np.nan),
            "total": members["lifetime_total"][slots],
            "outcomes": members["lifetime_count"][slots],
            "uncredited": members["lifetime_uncredited"][slots],
            "attributes": attributes[members["row"][slots]],
        }


def remove_forgotten(log: Log, recovered: list[Recovered], on_progress: OnProgress) -> None:
    """Removes those whom Kafka has been asked to forget, even if no worker has read the request yet."""
    forgotten = list({name for each in recovered for name in _forgotten_since(log, each, on_progress)})
    for shard, _ in recovered if forgotten else ():
        rows = shard.population.find(forgotten)
        shard.remove(rows[rows != NO_ROW].tolist())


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
        events = decode_events(records.values.tolist(), records.timestamps_ms, shard.vocabulary)
        yield from (events.individuals[at] for at in events.forgets - events.problems.keys())
