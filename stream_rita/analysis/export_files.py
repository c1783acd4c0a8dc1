"""An export on disk: two tables and a manifest, and how they are written and read back."""

import glob
import hashlib
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Self

import duckdb
import msgspec
import numpy as np

from stream_rita.backends.files.database import database
from stream_rita.core.arrays import Columns
from stream_rita.core.errors import RitaError
from stream_rita.core.events.lifecycle import LogEntry, Offer
from stream_rita.core.settings import Experiment, Metric, from_plain, to_plain

SUFFIXES = (".parquet", ".csv")
_PART_ROWS = 250_000

ROW_COLUMNS = {
    "individual": "VARCHAR",
    "period": "BIGINT",
    "arm": "VARCHAR",
    "probability": "DOUBLE",
    "response": "DOUBLE",
    "rank": "DOUBLE",
    "outcomes": "BIGINT",
    "reason": "VARCHAR",
    "decided_in": "BIGINT",
}
INDIVIDUAL_COLUMNS = {
    "individual": "VARCHAR",
    "group": "VARCHAR",
    "first_arm": "VARCHAR",
    "arm": "VARCHAR",
    "first_period": "BIGINT",
    "last_period": "BIGINT",
    "total": "DOUBLE",
    "outcomes": "BIGINT",
    "uncredited": "BIGINT",
    "attributes": "VARCHAR",
}
_USERS_TEXT = {"individual", "arm", "first_arm"}  # Attributes are JSON, and a brace starts no formula.

# What a spreadsheet would run, or turn into a number, a date or a truth value, and our own apostrophe.
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_MARK = rf"[\s.,:/%()+\-\p{{Sc}}]|{_MONTH}|[ap]m"
_CONVERTED = (
    r"(?is)[=+\-@'#\s\pC\pZ\x{FF1D}\x{FF0B}\x{FF0D}\x{FF20}].*|true|false|[\d.,]+e[+\-]?\d+"
    rf"|({_MARK})*\d(\d|{_MARK})*"
)
_SHOWN_AS_TYPED = r"0|[1-9]\d{0,10}"  # A longer number is shown, and saved, as 1.23457E+11.


class ExportedOffer(Offer, frozen=True, array_like=False):
    """An `Offer` that JSON spells with its fields' names."""


class ExportedEntry(LogEntry, frozen=True, array_like=False):
    """A `LogEntry` that JSON spells with its fields' names."""


class Manifest(msgspec.Struct):
    experiment: Experiment
    periods: int  # Closed ones.
    ended_in: int | None
    rows: int
    individuals: int
    notes: list[str]
    sha256: list[str] = []  # Of the two tables, so that those of different exports are never read as one.
    # These four are empty in an export from before there were projects.
    offers: list[ExportedOffer] = []
    log: list[ExportedEntry] = []
    guardrails: dict[str, Metric] = {}
    misexposed: int = 0  # Records of outsiders who were on another arm than the default.


def guardrail_columns(metric: str) -> dict[str, str]:
    return {f"{metric}_total": "DOUBLE", f"{metric}_outcomes": "BIGINT"}


def removed_after(offers: Iterable[Offer]) -> list[int]:
    """The last whole period of each arm that was removed."""
    return sorted({offer.removed_in - 1 for offer in offers if offer.removed_in})


def earlier_columns(period: int) -> dict[str, str]:
    """Three of an individual's columns as they stood after this period."""
    return {f"{name}_at_{period}": INDIVIDUAL_COLUMNS[name] for name in ("total", "outcomes", "last_period")}


def individual_columns(experiment: Experiment, offers: Iterable[Offer]) -> dict[str, str]:
    added = (*map(guardrail_columns, experiment.guardrails), *map(earlier_columns, removed_after(offers)))
    return INDIVIDUAL_COLUMNS | dict(chain.from_iterable(each.items() for each in added))


class Files(NamedTuple):
    rows: Path
    individuals: Path
    manifest: Path

    @classmethod
    def of(cls, rows: Path) -> Self:
        beside = (f"{rows.stem}.individuals{rows.suffix}", f"{rows.name}.manifest.json")
        return cls(rows, *(rows.parent / name for name in beside))

    def digests(self) -> list[str]:
        with self.rows.open("rb") as rows, self.individuals.open("rb") as individuals:
            return [hashlib.file_digest(file, "sha256").hexdigest() for file in (rows, individuals)]


@contextmanager
def staging(*targets: Path) -> Iterator[Path]:
    """A directory to write these files in. They take their places only if the block succeeds."""
    try:
        for target in targets:
            if target.exists() and not target.is_file():
                raise RitaError(f"Cannot write {target}: it is not a regular file. Pass another --out.")
        with tempfile.TemporaryDirectory(prefix=".stream-rita-", dir=targets[0].parent) as directory:
            yield Path(directory)
            for target in targets:
                Path(directory, target.name).replace(target)
    except (OSError, duckdb.IOException) as error:
        cause = getattr(error, "strerror", None) or error
        raise RitaError(f"Cannot write {targets[0]}: {cause}. Check the folder and its free space.") from None


def write_table(path: Path, columns: dict[str, str], batches: Iterable[Columns]) -> int:
    """Writes the batches a part at a time, and returns how many rows they had. NaN and None become blanks."""
    # DuckDB ignores the case of names, so it is handed the columns by number.
    typed = ", ".join(f'"{at}"::{kind} AS "{name}"' for at, (name, kind) in enumerate(columns.items()))
    count = 0
    with database(frugal=True) as db, tempfile.TemporaryDirectory(dir=path.parent.absolute()) as parts:
        db.execute("SET pandas_analyze_sample = 0")  # Every column of objects is text.
        for number, part in enumerate(regrouped(batches, list(columns))):
            db.register("part", {str(at): part[name] for at, name in enumerate(columns)})
            ((written,),) = db.execute(
                f"COPY (SELECT {typed} FROM part) TO $path (FORMAT parquet, DICTIONARY_SIZE_LIMIT 1000)",
                {"path": f"{parts}/{number:09}.parquet"},
            ).fetchall()
            count += written
        given = {"parts": f"{glob.escape(parts)}/*.parquet", "path": str(path.absolute())}
        selected, options = "*", "FORMAT parquet, COMPRESSION zstd"
        if _is_csv(path):
            given |= {"converted": _CONVERTED, "shown": _SHOWN_AS_TYPED}
            guarded = (
                "CASE WHEN regexp_full_match({0}, $converted) AND NOT regexp_full_match({0}, $shown) "
                "THEN '''' || {0} ELSE {0} END"
            )
            selected, options = _replacing(columns, guarded), "FORMAT csv, HEADER"
        source = "read_parquet($parts, hive_partitioning = false)"
        db.execute(f"COPY (SELECT {selected} FROM {source}) TO $path ({options})", given)
    return count


def regrouped(batches: Iterable[Columns], names: list[str]) -> Iterator[Columns]:
    """Joins small batches into large parts. There is at least one, so that an empty table has its columns."""

    def joined(held: list[Columns]) -> Columns:
        return {name: np.concatenate([batch[name] for batch in held] or [np.zeros(0)]) for name in names}

    held, size = list[Columns](), 0
    for batch in batches:
        held.append(batch)
        size += len(batch[names[0]])
        if size >= _PART_ROWS:
            yield joined(held)
            held, size = [], 0
    yield joined(held)


def _is_csv(path: Path) -> bool:
    return path.suffix.lower() == ".csv"


def _replacing(columns: dict[str, str], expression: str) -> str:
    replaced = (f"{expression.format(name)} AS {name}" for name in columns if name in _USERS_TEXT)
    return f"* REPLACE ({', '.join(replaced)})"


def write_manifest(files: Files, manifest: Manifest) -> None:
    manifest.sha256 = files.digests()
    files.manifest.write_bytes(msgspec.json.format(msgspec.json.encode(manifest, enc_hook=to_plain)) + b"\n")


def open_export(db: duckdb.DuckDBPyConnection, files: Files) -> Manifest:
    """Loads an export as the tables `exported_rows` and `individuals`."""
    remedy = f"Export again, or remove {files.manifest} to read {files.rows} alone, without the holdout."
    try:
        manifest = msgspec.json.decode(files.manifest.read_bytes(), type=Manifest, dec_hook=from_plain)
        if manifest.sha256 != files.digests():
            raise RitaError(f"{files.rows} or {files.individuals} has changed since the export. {remedy}")
    except OSError as error:
        raise RitaError(f"Cannot read {error.filename}: {error.strerror}. {remedy}") from None
    except msgspec.DecodeError as error:
        raise RitaError(f"Cannot read {files.manifest}: {error}. {remedy}") from None
    for table, path, columns in (
        ("exported_rows", files.rows, ROW_COLUMNS),
        ("individuals", files.individuals, individual_columns(manifest.experiment, manifest.offers)),
    ):
        given: dict[str, object] = {"path": glob.escape(str(path.absolute()))}
        query = "FROM read_parquet($path, hive_partitioning = false)"
        if _is_csv(path):
            # DuckDB ignores the case of names, so a guardrail that differs only in that gets a number.
            lowered = [name.lower() for name in columns]
            given["columns"] = {
                name if lowered.index(name.lower()) == at else str(at): kind
                for at, (name, kind) in enumerate(columns.items())
            }
            unguarded = _replacing(columns, "regexp_replace({0}, '^''', '')")
            query = (
                f"SELECT {unguarded} FROM read_csv($path, columns = $columns, header = true, "
                """auto_detect = false, delim = ',', quote = '"', escape = '"', hive_partitioning = false)"""
            )
        db.execute(f"CREATE TABLE {table} AS {query}", given)
    return manifest
