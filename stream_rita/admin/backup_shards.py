"""Takes shards apart for a backup, and makes any number of new ones. Only this part knows their insides."""

from collections import Counter
from collections.abc import Iterator
from copy import deepcopy
from itertools import compress

import numpy as np
from msgspec.structs import replace

from stream_rita.backends.partitioning import shard_of
from stream_rita.core.arrays import Ints
from stream_rita.core.events.commands import Settings
from stream_rita.core.events.timeline import Timeline
from stream_rita.core.formats.packing import from_table, to_table
from stream_rita.core.formats.snapshot import Chunk, add_chunk, chunks_of
from stream_rita.core.settings import Experiment
from stream_rita.core.shard import Shard
from stream_rita.core.state.assignment import ShardState, count_on_arms
from stream_rita.core.state.population import Population


def serials_of(shards: list[Shard]) -> Ints:
    return np.concatenate([shard.population["serial"][: len(shard.population)] for shard in shards])


def individuals_of(shards: list[Shard]) -> Iterator[Chunk]:
    return (chunk for shard in shards for chunk in chunks_of(shard.population))


class NewShards:
    """Holds the state and the individuals of each shard of a restored experiment."""

    def __init__(self, old: list[ShardState], count: int) -> None:
        self.timeline = _with_shards(old[0].timeline, count)
        self.states = [_state_of(number, old, self.timeline) for number in range(count)]
        self.populations = [Population(self.timeline.experiment) for _ in range(count)]

    def add(self, chunk: Chunk) -> None:
        owners = np.array([shard_of(name, len(self.states)) for name in chunk.individuals], int)
        columns = from_table(chunk.columns)
        for number, (state, population) in enumerate(zip(self.states, self.populations, strict=True)):
            # A hash does not tell its shard, so every shard gets every tombstone. An earlier restore may have
            # left an old copy on another shard, and the latest forget is the one that counts.
            for tombstone, time_ms in chunk.tombstones.items():
                population.tombstones[tombstone] = max(time_ms, population.tombstones.get(tombstone, 0))
            if (own := owners == number).any():
                table = to_table({name: column[own] for name, column in columns.items()})
                names, ids = list(compress(chunk.individuals, own)), list(compress(chunk.ids, own))
                add_chunk(population, Chunk(names, table, ids, list(compress(chunk.attributes, own))))
                count_on_arms(state, columns["arm"][own], +1)

    def keys(self, number: int) -> int:
        return len(self.populations[number]) + len(self.populations[number].tombstones)


def _state_of(number: int, old: list[ShardState], timeline: Timeline) -> ShardState:
    """Only the sum of the counts over the shards has a meaning, so shard 0 takes them all."""
    counted = old if number == 0 else []
    return replace(
        old[0],
        timeline=timeline,
        on_arm=[0] * len(old[0].on_arm),
        events=_total([state.events for state in counted]),
        events_before=_total([state.events_before for state in counted]),
        rejections=_total([state.rejections for state in counted]),
        decisions=sum(state.decisions for state in counted),
        summary=old[0].summary if number == 0 else None,
        serials=max(state.serials for state in old),  # Past every number that any shard ever gave out.
    )


def _total(counts: list[dict[str, int]]) -> dict[str, int]:
    return dict(sum(map(Counter, counts), Counter[str]()))


def _with_shards(old: Timeline, count: int) -> Timeline:
    def changed(experiment: Experiment) -> Experiment:
        return experiment.model_copy(update={"shards": count})

    assert old.recorded and old.first_settings  # An experiment without them is not backed up.
    timeline = deepcopy(old)
    timeline.experiment, timeline.first_settings = changed(old.experiment), changed(old.first_settings)
    timeline.recorded = latest = replace(old.recorded, experiment=changed(old.recorded.experiment))
    # These let a worker recognise an earlier file, in which `shards` must now be the new number.
    known: list[Settings] = [
        replace(latest, experiment=each) for each in (timeline.first_settings, timeline.experiment)
    ]
    timeline.fingerprints = sorted(
        latest.fingerprints.union(old.fingerprints, *(each.fingerprints for each in known))
    )
    return timeline
