"""Exports a live experiment from Kafka: its individuals from the snapshots, and its rows from `.history`."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np
from msgspec.structs import astuple

from stream_rita.analysis import export_files
from stream_rita.analysis.export_files import ROW_COLUMNS, SUFFIXES, Files, Manifest
from stream_rita.analysis.individuals import Roster, individual_table, recover_shards, roster_of
from stream_rita.analysis.rows import RowBuilder, spelled
from stream_rita.backends.connection import Connection
from stream_rita.core.arrays import slices
from stream_rita.core.errors import RitaError
from stream_rita.core.formats.history import Block
from stream_rita.core.words import counted_noun
from stream_rita.replica.together import OnProgress, history_with_progress

_CHUNK = 50_000


def export(
    connection: Connection, out: Path, on_progress: OnProgress, experiment: str | None = None
) -> Manifest:
    """Writes `out` and the two files beside it. A failure leaves any earlier export as it was."""
    if out.suffix.lower() not in SUFFIXES:
        raise RitaError(f"Cannot tell the format of {out}. End its name in {' or '.join(SUFFIXES)}.")
    with export_files.staging(*Files.of(out)) as directory:
        roster, notes = read_roster(connection, on_progress, experiment)
        history = history_with_progress(connection.log, on_progress)
        return write_export(Files.of(directory / out.name), roster, history, notes)


def read_roster(
    connection: Connection, on_progress: OnProgress, experiment: str | None
) -> tuple[Roster, list[str]]:
    """The experiment's individuals, and a note if the workers are behind."""
    latest = connection.timeline().of(experiment, removed_too=True)
    shards = recover_shards(connection, on_progress)
    if latest.name not in shards[0].timeline.lifecycles:
        raise RitaError(f"No worker has read the settings of {latest.name} yet. Start `stream-rita worker`.")
    roster = roster_of(shards, latest.name, partial(history_with_progress, connection.log, on_progress))
    behind = latest.period - roster.lifecycle.period
    return roster, [f"Periods left out because no worker has closed them yet: {behind:,}."] * (behind > 0)


def write_export(files: Files, roster: Roster, history: Iterable[Block], notes: list[str]) -> Manifest:
    """The history must reach at least as far as the roster does."""
    lifecycle, ids = roster.lifecycle, roster.columns["individual"]
    builder, arms = RowBuilder(lifecycle, roster.columns), np.array(lifecycle.arm_names, object)
    rows = (spelled(each, arms) | {"individual": ids[each["who"]]} for each in builder.rows(history))
    row_count = export_files.write_table(files.rows, ROW_COLUMNS, rows)

    table = individual_table(roster, builder.earlier)
    for name in ("last_period", *(name for name in builder.earlier if name.startswith("last_period"))):
        table[name] = np.where(table[name] > 0, table[name], np.nan)
    parts = ({name: column[part] for name, column in table.items()} for part in slices(len(ids), _CHUNK))
    columns = export_files.individual_columns(lifecycle.experiment, lifecycle.offers)
    export_files.write_table(files.individuals, columns, parts)
    manifest = manifest_of(roster, builder, notes, row_count)
    export_files.write_manifest(files, manifest)
    return manifest


def manifest_of(roster: Roster, builder: RowBuilder, notes: list[str], row_count: int = 0) -> Manifest:
    """Call it when the builder has made all its rows. Only an export counts them."""
    lifecycle = roster.lifecycle
    if builder.incomplete:
        notes = [
            *notes,
            f"The oldest decisions of {counted_noun(builder.incomplete, 'individual')} have left Kafka, so "
            "their rows are missing. Totals are whole.",
        ]
    return Manifest(
        experiment=lifecycle.experiment,
        periods=lifecycle.period - 1,
        ended_in=roster.ended_in,
        rows=row_count,
        individuals=len(roster.columns["serial"]),
        notes=notes,
        offers=[export_files.ExportedOffer(*astuple(offer)) for offer in lifecycle.offers],
        log=[export_files.ExportedEntry(*astuple(entry)) for entry in lifecycle.log],
        guardrails=roster.guardrails,
        misexposed=roster.misexposed,
    )
