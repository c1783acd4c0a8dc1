"""Shares out a backup's individuals and counts among any number of new shards."""

from collections import Counter
from copy import copy
from itertools import compress
from typing import Any

import numpy as np
from msgspec.structs import replace

from stream_rita.backends.partitioning import ownership, shard_of
from stream_rita.core.arrays import Columns, Ints, Mask, grown
from stream_rita.core.events.commands import Settings
from stream_rita.core.events.timeline import Timeline
from stream_rita.core.formats.packing import Table, from_table, to_table
from stream_rita.core.formats.snapshot import Chunk, add_chunk
from stream_rita.core.settings import Experiment
from stream_rita.core.shard import Shard
from stream_rita.core.state.counts import ExperimentState, ShardState
from stream_rita.core.state.members import Group

_PLACE = np.dtype([("shard", "u1"), ("row", "u4")])


def serials_of(shards: list[Shard]) -> Ints:
    return np.concatenate([shard.population["serial"][: len(shard.population)] for shard in shards])


class NewShards:
    """Holds the shards of a restored project, and where each individual of an old shard has gone."""

    def __init__(self, old: list[ShardState], count: int) -> None:
        self.timeline = _with_shards(old[0].timeline, count)
        self.shards = [Shard(n, _state_of(n, old, self.timeline), ownership(n, count)) for n in range(count)]
        self._places = [np.zeros(0, _PLACE) for _ in old]  # By old shard and row.
        self._rows_read = [0] * len(old)

    def add(self, old_shard: int, chunk: Chunk) -> None:
        """Takes each old shard's chunks in their order."""
        if chunk.experiment is not None:
            self._add_members(old_shard, chunk.experiment, from_table(chunk.columns))
        elif chunk.individuals:
            self._add_individuals(old_shard, chunk)
        # A hash does not tell its shard, so every shard gets every tombstone. An earlier restore may have
        # left an old copy on another shard, and the latest forget is the one that counts.
        for tombstones in (shard.population.tombstones for shard in self.shards):
            for tombstone, time_ms in chunk.tombstones.items():
                tombstones[tombstone] = max(time_ms, tombstones.get(tombstone, 0))

    def _add_individuals(self, old_shard: int, chunk: Chunk) -> None:
        start, end = self._rows_read[old_shard], self._rows_read[old_shard] + len(chunk.individuals)
        self._places[old_shard], self._rows_read[old_shard] = grown(self._places[old_shard], end), end
        places, columns = self._places[old_shard][start:end], from_table(chunk.columns)
        places["shard"] = [shard_of(name, len(self.shards)) for name in chunk.individuals]
        for shard in self.shards:
            own = places["shard"] == shard.number
            if names := list(compress(chunk.individuals, own)):
                places["row"][own] = len(shard.population) + np.arange(len(names))
                ids, attributes = list(compress(chunk.ids, own)), list(compress(chunk.attributes, own))
                add_chunk(shard, Chunk(names, None, _selected(columns, own), ids, attributes))

    def _add_members(self, old_shard: int, experiment: str, columns: Columns) -> None:
        places, entered = self._places[old_shard][columns["row"]], columns["group"] != Group.outsider
        for shard in self.shards:
            if (own := places["shard"] == shard.number).any():
                add_chunk(shard, Chunk([], experiment, _selected(columns | {"row": places["row"]}, own)))
                state = shard.state.experiments[experiment]
                on_arm = np.bincount(columns["arm"][own & entered], minlength=len(state.on_arm))
                state.on_arm = (state.on_arm + on_arm).tolist()
                state.outsiders += int(np.count_nonzero(own & ~entered))


def _selected(columns: Columns, rows: Mask) -> Table:
    return to_table({name: column[rows] for name, column in columns.items()})


def _state_of(number: int, old: list[ShardState], timeline: Timeline) -> ShardState:
    """Only the sum of the counts over the shards has a meaning, so shard 0 takes them all."""
    counted = old if number == 0 else []

    def of_experiment(name: str, first: ExperimentState) -> ExperimentState:
        parts = [state.experiments[name] for state in counted]
        return replace(
            first,
            on_arm=[0] * len(first.on_arm),
            outsiders=0,
            misexposed=sum(part.misexposed for part in parts),
            summary=first.summary if number == 0 else None,
            **_totals(parts, "shared_before", "events", "events_before", "outside"),
        )

    return ShardState(
        copy(timeline),
        {name: of_experiment(name, first) for name, first in old[0].experiments.items()},
        serials=max(state.serials for state in old),  # Past every number that any shard ever gave out.
        decisions=sum(state.decisions for state in counted),
        **_totals(counted, "shared", "rejections"),
    )


def _totals(states: list[Any], *fields: str) -> dict[str, Any]:
    return {
        field: dict(sum((Counter(getattr(state, field)) for state in states), Counter[str]()))
        for field in fields
    }


def _with_shards(old: Timeline, count: int) -> Timeline:
    def of_experiment(experiment: Experiment) -> Experiment:
        return experiment.model_copy(update={"shards": count})

    def of_settings(settings: Settings) -> Settings:
        experiments = {name: of_experiment(each) for name, each in settings.project.experiments.items()}
        return replace(
            settings,
            project=settings.project.model_copy(update={"shards": count, "experiments": experiments}),
        )

    assert old.recorded  # A project without recorded settings is not backed up.
    first, recorded = of_settings(old.first_settings), of_settings(old.recorded)
    lifecycles = {
        name: replace(each, experiment=of_experiment(each.experiment))
        for name, each in old.lifecycles.items()
    }
    # These let a worker recognise an earlier file, in which `shards` must now be the new number.
    known = first.fingerprints | recorded.fingerprints | of_settings(old.in_force).fingerprints
    return replace(
        old,
        first_settings=first,
        recorded=recorded,
        lifecycles=lifecycles,
        fingerprints=sorted(known.union(old.fingerprints)),
    )
