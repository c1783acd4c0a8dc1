"""Writes an experiment to one file, from Kafka alone, whether or not its workers run."""

import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from stream_rita.admin.backup_file import writing
from stream_rita.admin.backup_input import UnreadInput, relay_and_ends
from stream_rita.admin.backup_shards import individuals_of, serials_of
from stream_rita.backends.connection import Connection
from stream_rita.backends.inbox import read_batches
from stream_rita.backends.ports import Log
from stream_rita.core.closing.summary import Summary, decode_summary
from stream_rita.core.errors import RitaError
from stream_rita.core.formats.backup import Contents, Individuals, Past, Published, Section
from stream_rita.core.formats.history import DecisionBlock, History
from stream_rita.core.formats.outputs import Decisions
from stream_rita.core.formats.packing import RULES_VERSION, from_table, pack, to_table
from stream_rita.core.shard import Output, Shard
from stream_rita.core.state.index import NO_ROW
from stream_rita.core.state.serials import SerialIndex
from stream_rita.replica.together import OnProgress, history_with_progress, recover_together


def back_up(connection: Connection, path: Path, on_progress: OnProgress) -> Contents:
    """It reflects every record that Kafka held at the call. A failure leaves an earlier file whole."""
    with writing(path) as file:
        if (recorded := connection.timeline().recorded) is None:
            raise RitaError("No worker has run this experiment yet, so there is nothing to back up.")
        log, recovered = connection.log, recover_together(connection, on_progress)
        shards = [shard for shard, _ in recovered]
        for past in _history(log, shards, on_progress):
            file.add(past)
        for summaries in _summaries(log, shards[0]):
            file.add(summaries)

        # Commands come first, so that every outcome written before one of them is below the ends.
        control_end, time_s = log.ends("control", [0])[0], time.time()
        source = recorded.source or connection.config.source
        relay, ends = relay_and_ends(log, source.topic if source else None, on_progress)
        for output in UnreadInput(log, recovered, ends, on_progress).apply(control_end):
            for section in _sections_of(output):
                file.add(section)

        done, count = 0, sum(len(shard.population) for shard in shards)
        for chunk in individuals_of(shards):
            on_progress("Writing the individuals", done := done + len(chunk.individuals), count)
            file.add(Individuals(chunk))
        states = [shard.state for shard in shards]
        file.finish(contents := Contents(time_s, RULES_VERSION, states, count, msgspec.json.encode(relay)))
    return contents


def _history(log: Log, shards: list[Shard], on_progress: OnProgress) -> Iterator[Past]:
    """Leaves out later periods, later arrivals and the forgotten.

    The decisions of an override or end that a worker applies during the backup can come twice: from here, and
    from the unread input. That changes no export, as only an individual's last decision in a period counts.
    """
    index, period, ended_in = (
        SerialIndex(serials_of(shards)),
        shards[0].timeline.period,
        shards[0].state.ended_in,
    )
    for block in history_with_progress(log, on_progress):
        if isinstance(block, DecisionBlock):
            is_past = block.period <= period
        else:
            is_past = ended_in is not None if block.status == "ending" else block.period < period
        columns = from_table(block.table)
        if is_past and (known := index.find(columns["serial"]) != NO_ROW).any():
            if not known.all():
                block.table = to_table({name: column[known] for name, column in columns.items()})
            yield Past(pack(block))


def _summaries(log: Log, shard: Shard) -> Iterator[Published]:
    partitions = range(log.describe()["periods"].partitions)
    for records in read_batches(
        log, "periods", log.starts("periods", partitions), log.ends("periods", partitions)
    ):
        values = [value for value in records.values if decode_summary(value).period < shard.timeline.period]
        if values:
            yield Published("periods", [shard.experiment.name] * len(values), values)


def _sections_of(output: Output | Summary) -> Iterator[Section]:
    if isinstance(history := output.history if isinstance(output, Decisions) else output, History):
        yield from map(Past, history.encode())
    if not isinstance(output, History):
        yield from (Published(output.topic, list(keys), values) for keys, values in output.encode())
