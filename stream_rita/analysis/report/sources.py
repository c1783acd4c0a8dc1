"""Reads a report's evidence from an export or from Kafka. Only a part of the rows is in memory at a time."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb
import numpy as np

from stream_rita.analysis.export import manifest_of, read_roster
from stream_rita.analysis.export_files import Files, individual_columns, open_export
from stream_rita.analysis.individuals import Roster, individual_table
from stream_rita.analysis.report.evidence import Evidence, all_arms_of, evidence_of, overrides_count_before
from stream_rita.analysis.report.trial import trial_evidence
from stream_rita.analysis.row_files import RowFiles
from stream_rita.analysis.rows import RowBuilder
from stream_rita.backends.connection import Connection
from stream_rita.backends.files.database import database
from stream_rita.core.arrays import Columns
from stream_rita.core.draws import CERTAIN
from stream_rita.core.errors import RitaError
from stream_rita.core.formats.history import UNKNOWN_REASON, Block
from stream_rita.core.state.index import NO_ROW
from stream_rita.core.state.members import Reason
from stream_rita.core.state.serials import SerialIndex
from stream_rita.replica.together import OnProgress, history_with_progress
from stream_rita.runtime.scratch import scratch_folder

_BATCH_ROWS = 1_000_000


@contextmanager
def open_evidence(
    path: Path, names: dict[str, str] | None = None, where: dict[str, list[str]] | None = None
) -> Iterator[Evidence]:
    """A file with a manifest beside it is an export. `names` has a trial's own names for its columns."""
    files = Files.of(path)
    if files.manifest.exists() and (names or where):
        raise RitaError(f"{path} is an export, which is read whole. Leave out the column names and --where.")
    with database(frugal=True) as db:
        try:
            yield (
                _exported(db, files) if files.manifest.exists() else trial_evidence(path, names or {}, where)
            )
        except (duckdb.OutOfMemoryException, duckdb.IOException) as error:
            raise RitaError(
                f"Ran out of room while summing {path} ({str(error).splitlines()[0]}). Set TMPDIR to a "
                "folder with more free space."
            ) from None


@contextmanager
def open_live_evidence(
    connection: Connection, experiment: str, on_progress: OnProgress
) -> Iterator[Evidence]:
    roster, notes = read_roster(connection, on_progress, experiment)
    with scratch_folder() as folder:
        history = history_with_progress(connection.log, on_progress)
        yield live_evidence(roster, RowFiles(folder), history, notes)


def live_evidence(roster: Roster, files: RowFiles, history: Iterable[Block], notes: list[str]) -> Evidence:
    """The same as an export would give. It first adds the history's new periods to the files."""
    lifecycle, serials = roster.lifecycle, roster.columns["serial"]
    builder = RowBuilder(lifecycle, roster.columns)
    files.extend(builder, history, lifecycle.period)
    manifest = manifest_of(roster, builder, notes)
    overridden = [
        rows["serial"][np.isin(rows["reason"], (Reason.override, Reason.released))]
        for period, rows in files.periods()
        if period < overrides_count_before(manifest)
    ]
    counted = ~np.isin(serials, np.concatenate([np.zeros(0, np.int64), *overridden]))
    index = SerialIndex(serials[counted])
    numbers = np.array(list(map(all_arms_of(manifest).index, lifecycle.arm_names)))  # Of the arms, by id.

    def batches() -> Iterator[Columns]:
        for period, rows in files.periods():
            who = index.find(rows["serial"])
            if len(kept := np.flatnonzero((who != NO_ROW) & ~np.isnan(rows["response"]))):
                own = rows.take(kept)
                yield {
                    "period": np.full(len(kept), period),
                    "who": who[kept],
                    "arm": numbers[own["arm"]],
                    "probability": own["ppm"] / CERTAIN,
                    "response": own["response"].copy(),
                    "outcomes": own["outcomes"].astype(np.int64),
                    "ranked": ~np.isnan(own["rank"]),
                    "decided_in": np.where(own["reason"] == UNKNOWN_REASON, period, own["decided_in"]),
                }

    table = individual_table(roster, builder.earlier)
    names = individual_columns(lifecycle.experiment, lifecycle.offers).keys() - {"individual", "arm"}
    people = {name: table[name][counted] for name in names}
    # A shard keeps whole numbers in narrow unsigned types, in which a difference would wrap around.
    people |= {name: column.astype(np.int64) for name, column in people.items() if column.dtype.kind == "u"}
    return evidence_of(manifest, people, batches)


def _exported(db: duckdb.DuckDBPyConnection, files: Files) -> Evidence:
    manifest = open_export(db, files)
    db.execute(
        "CREATE TABLE people AS SELECT row_number() OVER (ORDER BY individual) - 1 AS who, * FROM "
        "individuals ANTI JOIN (SELECT individual FROM exported_rows WHERE reason IN ('override', "
        "'released') AND period < $1) USING (individual)",
        [overrides_count_before(manifest)],
    )
    db.execute(
        "CREATE TABLE responses AS SELECT period, who, list_position($1, exported_rows.arm) - 1 AS arm, "
        "probability, response, exported_rows.outcomes, rank IS NOT NULL AS ranked, "
        "coalesce(decided_in, period) AS decided_in FROM exported_rows JOIN people USING (individual) "
        "WHERE response IS NOT NULL",
        [list(all_arms_of(manifest))],
    )

    def columns(query: str, *parameters: object) -> Columns:
        found = db.execute(query, parameters).fetchnumpy()
        return {name: np.ma.filled(column, 0) for name, column in found.items()}

    def batches() -> Iterator[Columns]:
        for first, last in db.execute(
            "SELECT min(period), max(period) FROM (SELECT period, sum(count(*)) OVER (ORDER BY period) // $1 "
            "AS batch FROM responses GROUP BY period) GROUP BY batch ORDER BY batch",
            [_BATCH_ROWS],
        ).fetchall():
            yield columns("FROM responses WHERE period BETWEEN $1 AND $2 ORDER BY period, who", first, last)

    # By position, because DuckDB ignores the case of names and two metrics may differ only in that.
    _, *names = individual_columns(manifest.experiment, manifest.offers)
    people = columns("SELECT * EXCLUDE (who, individual) FROM people ORDER BY who").values()
    return evidence_of(manifest, dict(zip(names, people, strict=True)), batches)
