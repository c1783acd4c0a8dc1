"""Writes a project to one file, from Kafka alone, whether or not its workers run."""

import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from stream_rita.admin.backup_file import writing
from stream_rita.admin.backup_input import UnreadInput, relay_and_ends
from stream_rita.admin.backup_shards import serials_of
from stream_rita.backends.connection import Connection
from stream_rita.backends.inbox import read_batches
from stream_rita.backends.ports import Log
from stream_rita.core.closing.summary import Summary, decode_summary
from stream_rita.core.errors import RitaError
from stream_rita.core.events.timeline import Timeline
from stream_rita.core.formats.backup import Contents, Individuals, Past, Published, Section
from stream_rita.core.formats.history import Block, DecisionBlock, History, MembersBlock, TotalsBlock
from stream_rita.core.formats.outputs import Decisions
from stream_rita.core.formats.packing import RULES_VERSION, from_table, pack, to_table
from stream_rita.core.formats.snapshot import chunks_of
from stream_rita.core.shard import Output, Shard
from stream_rita.core.state.index import NO_ROW
from stream_rita.core.state.serials import SerialIndex
from stream_rita.replica.together import OnProgress, history_with_progress, recover_together


def back_up(connection: Connection, path: Path, on_progress: OnProgress) -> Contents:
    """The backup reflects every record that Kafka held at the call. A failure keeps any earlier file."""
    with writing(path) as file:
        if (recorded := connection.timeline().recorded) is None:
            raise RitaError("No worker has run this project yet, so there is nothing to back up.")
        log, recovered = connection.log, recover_together(connection, on_progress)
        shards = [shard for shard, _ in recovered]
        for past in _history(log, shards, on_progress):
            file.add(past)
        for summaries in _summaries(log, shards[0].timeline):
            file.add(summaries)

        # The end of `.control` is read first, so that `ends` covers every outcome before its last command.
        control_end, time_s = log.ends("control", [0])[0], time.time()
        source = recorded.source or connection.config.settings.source
        relay, ends = relay_and_ends(log, source.topic if source else None, on_progress)
        for output in UnreadInput(log, recovered, ends, on_progress).apply(control_end):
            for section in _sections_of(output):
                file.add(section)

        done, count = 0, sum(len(shard.population) for shard in shards)
        for shard in shards:
            for chunk in chunks_of(shard):
                on_progress("Writing the individuals", done := done + len(chunk.individuals), count)
                file.add(Individuals(shard.number, chunk))
        states = [shard.state for shard in shards]
        file.finish(contents := Contents(time_s, RULES_VERSION, states, count, msgspec.json.encode(relay)))
    return contents


def _history(log: Log, shards: list[Shard], on_progress: OnProgress) -> Iterator[Past]:
    """The history up to the recovered shards, without later periods, later entrants or the forgotten.

    Decisions that a worker makes for an open period during the backup can come twice: from here, and from the
    unread input. That changes no export, as only an individual's last decision in a period counts.
    """
    index, timeline = SerialIndex(serials_of(shards)), shards[0].timeline
    for block in history_with_progress(log, on_progress):
        columns = from_table(block.table)
        if _is_past(block, timeline) and (known := index.find(columns["serial"]) != NO_ROW).any():
            if not known.all():
                block.table = to_table({name: column[known] for name, column in columns.items()})
            yield Past(pack(block))


def _is_past(block: Block, timeline: Timeline) -> bool:
    if (lifecycle := timeline.lifecycles.get(block.experiment)) is None:
        return False
    match block:
        case DecisionBlock():
            return block.period <= lifecycle.period
        case MembersBlock():
            return lifecycle.removed
        case TotalsBlock(status="ending"):
            return lifecycle.ended is not None
    return block.period < lifecycle.period


def _summaries(log: Log, timeline: Timeline) -> Iterator[Published]:
    partitions = range(log.describe()["periods"].partitions)
    for records in read_batches(
        log, "periods", log.starts("periods", partitions), log.ends("periods", partitions)
    ):
        past = Published("periods", [], [])
        for value, summary in zip(records.values, map(decode_summary, records.values), strict=True):
            lifecycle = timeline.lifecycles.get(summary.settings.name)
            if lifecycle and summary.period < lifecycle.period:
                past.keys.append(lifecycle.name)
                past.values.append(value)
        if past.values:
            yield past


def _sections_of(output: Output | Summary) -> Iterator[Section]:
    if isinstance(history := output.history if isinstance(output, Decisions) else output, History):
        yield from map(Past, history.encode())
    if not isinstance(output, History):
        yield from (Published(output.topic, list(keys), values) for keys, values in output.encode())
