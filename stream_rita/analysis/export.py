"""Exports a live experiment from Kafka: its individuals from the snapshots, and its rows from `.history`."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from stream_rita.analysis import export_files
from stream_rita.analysis.export_files import INDIVIDUAL_COLUMNS, ROW_COLUMNS, SUFFIXES, Files, Manifest
from stream_rita.analysis.individuals import individual_rows, remove_forgotten, roster
from stream_rita.analysis.rows import RowBuilder
from stream_rita.backends.connection import Connection
from stream_rita.core.errors import RitaError
from stream_rita.core.experiment.part import ExperimentPart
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
        lifecycle = connection.timeline().of(experiment)
        recovered = recover_together(connection, on_progress, skip_lost=True)
        remove_forgotten(connection.log, recovered, on_progress)
        parts, notes = [shard.experiments[lifecycle.name] for shard, _ in recovered], []
        if (behind := lifecycle.period - parts[0].lifecycle.period) > 0:
            notes.append(f"Periods left out because no worker has closed them yet: {behind:,}.")
        history = history_with_progress(connection.log, on_progress)
        return write_export(Files.of(directory / out.name), parts, history, notes)


def write_export(
    files: Files, parts: list[ExperimentPart], history: Iterable[Block], notes: list[str]
) -> Manifest:
    """The shards must be in the same period, and the history must reach at least as far as they do."""
    lifecycle = parts[0].lifecycle
    builder = RowBuilder(lifecycle, roster(parts))
    row_count = export_files.write_table(files.rows, ROW_COLUMNS, builder.rows(history))
    if builder.incomplete:
        notes = [
            *notes,
            f"The oldest decisions of {counted_noun(builder.incomplete, 'individual')} have left Kafka, so "
            "their rows are missing. Totals are whole.",
        ]
    individuals = chain.from_iterable(map(individual_rows, parts))
    manifest = Manifest(
        experiment=lifecycle.experiment,
        periods=lifecycle.period - 1,
        ended_in=parts[0].state.ended_in,
        rows=row_count,
        individuals=export_files.write_table(files.individuals, INDIVIDUAL_COLUMNS, individuals),
        notes=notes,
    )
    export_files.write_manifest(files, manifest)
    return manifest
