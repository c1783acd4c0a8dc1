"""The individuals of an export. This is the only part of it that knows how a shard holds them."""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from stream_rita.analysis.export_files import guardrail_columns
from stream_rita.backends.connection import Connection
from stream_rita.backends.inbox import read_batches
from stream_rita.backends.ports import Log
from stream_rita.core.arrays import Columns
from stream_rita.core.events.chunks import decode_in_chunks
from stream_rita.core.events.commands import Forget
from stream_rita.core.events.lifecycle import Lifecycle
from stream_rita.core.formats.history import Block, MembersBlock, TotalsBlock
from stream_rita.core.records import Records, Topic
from stream_rita.core.settings import Metric
from stream_rita.core.shard import Shard
from stream_rita.core.state.index import NO_ROW
from stream_rita.core.state.members import Group, guardrail_prefixes
from stream_rita.core.state.population import Population
from stream_rita.core.state.serials import SerialIndex
from stream_rita.replica.together import OnProgress, Recovered, recover_together


@dataclass(frozen=True)
class Roster:
    """Everyone who entered one experiment, on any shard."""

    lifecycle: Lifecycle
    ended_in: int | None
    guardrails: dict[str, Metric]
    misexposed: int  # Records of outsiders on another arm than the default. 0 once it is removed.
    columns: Columns  # `individual`, `serial`, `attributes`, and those that `_stored_names` gives.


def roster_of(shards: list[Shard], name: str, history: Callable[[], Iterable[Block]]) -> Roster:
    """The history is read only for a removed experiment, whose members have left the shards."""
    timeline = shards[0].timeline
    lifecycle = timeline.of(name, removed_too=True)
    ended_in, members = _removed(lifecycle, history()) if lifecycle.removed else _live(lifecycle, shards)
    everyone = _joined([_identities(shard.population) for shard in shards])
    rows = SerialIndex(everyone.pop("serial")).find(members["serial"])
    known = rows != NO_ROW  # The others were forgotten after the experiment was removed.
    columns = {key: column[known] for key, column in members.items()}
    columns |= {key: column[rows[known]] for key, column in everyone.items()}
    metrics = timeline.former_metrics | timeline.metrics
    guardrails = {key: metrics[key] for key in lifecycle.experiment.guardrails}
    misexposed = 0 if lifecycle.removed else sum(each.state.experiments[name].misexposed for each in shards)
    return Roster(lifecycle, ended_in, guardrails, misexposed, columns)


def _stored_names(lifecycle: Lifecycle) -> list[str]:
    prefixes = ("", *guardrail_prefixes(lifecycle).values())
    totals = [prefix + name for prefix in prefixes for name in ("lifetime_total", "lifetime_count")]
    return ["group", "first_arm", "arm", "first_period", "last_period", "lifetime_uncredited", *totals]


def _live(lifecycle: Lifecycle, shards: list[Shard]) -> tuple[int | None, Columns]:
    parts, names = [shard.experiments[lifecycle.name] for shard in shards], _stored_names(lifecycle)
    members = [
        {"serial": part.members.serials(part.entered)} | part.members.gather(names, part.entered)
        for part in parts
    ]
    return parts[0].state.ended_in, _joined(members)


def _removed(lifecycle: Lifecycle, history: Iterable[Block]) -> tuple[int, Columns]:
    names = ["serial", *_stored_names(lifecycle)]
    members = [{name: np.zeros(0, np.uint8) for name in names}]
    # The log keeps only its latest entries, and the history has no block for an end that had no outcomes.
    ends = [lifecycle.period, *(entry.period for entry in lifecycle.log if entry.what == "end")]
    for block in (block for block in history if block.experiment == lifecycle.name):
        if isinstance(block, MembersBlock):
            members.append({name: column.copy() for name, column in block.columns.items() if name in names})
        elif isinstance(block, TotalsBlock) and block.status == "ending":
            ends.append(block.period)
    return min(ends), _joined(members)


def _identities(population: Population) -> Columns:
    attributes = np.full(len(population), "{}", object)
    attributes[list(population.attributes)] = list(map(bytes.decode, population.attributes.values()))
    columns = {name: population[name][: len(population)] for name in ("individual", "serial")}
    return columns | {"attributes": attributes}


def _joined(parts: list[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def individual_table(roster: Roster, earlier: Columns) -> Columns:
    """The export's table of individuals. `earlier` comes from the `RowBuilder`."""
    arms, stored = np.array(roster.lifecycle.arm_names, object), roster.columns
    table = (
        stored
        | earlier
        | {
            "group": np.array([each.name for each in Group], object)[stored["group"]],
            "first_arm": arms[stored["first_arm"]],
            "arm": arms[stored["arm"]],
            "total": stored["lifetime_total"],
            "outcomes": stored["lifetime_count"],
            "uncredited": stored["lifetime_uncredited"],
        }
    )
    for metric, prefix in guardrail_prefixes(roster.lifecycle).items():
        total, outcomes = guardrail_columns(metric)
        table[total], table[outcomes] = stored[prefix + "lifetime_total"], stored[prefix + "lifetime_count"]
    return table


def recover_shards(connection: Connection, on_progress: OnProgress) -> list[Shard]:
    """Every shard as Kafka has it, without those whom it has been asked to forget."""
    recovered = recover_together(connection, on_progress, skip_lost=True)
    remove_forgotten(connection.log, recovered, on_progress)
    return [shard for shard, _ in recovered]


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
        for events in (chunk.events for chunk in decode_in_chunks(records, shard.vocabulary)):
            yield from (events.individuals[at] for at in events.forgets - events.problems.keys())
