"""Exports a live experiment from Kafka: its individuals from the snapshots, and its rows from `.history`."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

from msgspec.structs import astuple

from stream_rita.analysis import export_files
from stream_rita.analysis.export_files import ROW_COLUMNS, SUFFIXES, Files, Manifest
from stream_rita.analysis.individuals import Roster, individual_rows, remove_forgotten, roster_of
from stream_rita.analysis.rows import RowBuilder
from stream_rita.backends.connection import Connection
from stream_rita.core.errors import RitaError
from stream_rita.core.formats.history import Block
from stream_rita.core.words import counted_noun
from stream_rita.replica.together import OnProgress, history_with_progress, recover_together


def export(
    connection: Connection, out: Path, on_progress: OnProgress, experiment: str | None = None
) -> Manifest:
    """Writes `out` and the two files beside it. A failure leaves any earlier export as it was."""
    if out.suffix.lower() not in SUFFIXES:
        raise RitaError(f"Cannot tell the format of {out}. End its name in {' or '.join(SUFFIXES)}.")
    with export_files.staging(*Files.of(out)) as directory:
        latest = connection.timeline().of(experiment, removed_too=True)
        recovered = recover_together(connection, on_progress, skip_lost=True)
        remove_forgotten(connection.log, recovered, on_progress)
        shards, history = (
            [shard for shard, _ in recovered],
            partial(history_with_progress, connection.log, on_progress),
        )
        if latest.name not in shards[0].timeline.lifecycles:
            raise RitaError(
                f"No worker has read the settings of {latest.name} yet. Start `stream-rita worker`."
            )
        roster, notes = roster_of(shards, latest.name, history), []
        del recovered, shards  # The other experiments' state is no longer needed.
        if (behind := latest.period - roster.lifecycle.period) > 0:
            notes.append(f"Periods left out because no worker has closed them yet: {behind:,}.")
        return write_export(Files.of(directory / out.name), roster, history(), notes)


def write_export(files: Files, roster: Roster, history: Iterable[Block], notes: list[str]) -> Manifest:
    """The history must reach at least as far as the roster does."""
    lifecycle = roster.lifecycle
    builder = RowBuilder(lifecycle, roster.columns)
    row_count = export_files.write_table(files.rows, ROW_COLUMNS, builder.rows(history))
    if builder.incomplete:
        notes = [
            *notes,
            f"The oldest decisions of {counted_noun(builder.incomplete, 'individual')} have left Kafka, so "
            "their rows are missing. Totals are whole.",
        ]
    columns = export_files.individual_columns(lifecycle.experiment)
    manifest = Manifest(
        experiment=lifecycle.experiment,
        periods=lifecycle.period - 1,
        ended_in=roster.ended_in,
        rows=row_count,
        individuals=export_files.write_table(files.individuals, columns, individual_rows(roster)),
        notes=notes,
        offers=[export_files.ExportedOffer(*astuple(offer)) for offer in lifecycle.offers],
        log=[export_files.ExportedEntry(*astuple(entry)) for entry in lifecycle.log],
        guardrails=roster.guardrails,
        misexposed=roster.misexposed,
    )
    export_files.write_manifest(files, manifest)
    return manifest
