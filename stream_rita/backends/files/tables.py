"""Loads the wanted columns of a user's file as text: CSV, TSV, JSON Lines or Parquet.

DuckDB does the reading. Whatever comes from the user reaches it as a bound parameter, never as SQL.
"""

import difflib
import glob
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import duckdb

from stream_rita.backends.files.columns import Column
from stream_rita.backends.files.database import database
from stream_rita.core.errors import RitaError

# Only the delimiter is left to the sniffer. Its other guesses lose rows: it may take the id #1 for a comment,
# two apostrophes for quotes, or the rows above a wider one for a title.
_DIALECT = (
    """header = false, comment = '', quote = '"', escape = '"', null_padding = true, """
    "hive_partitioning = false"
)
_HEADER_SEARCH_ROWS = 100
_SPARE_CELLS = 8  # read past the header's end, to notice a row that an unquoted delimiter has shifted
_NAMING = "If it is JSON Lines or Parquet, end its name in .jsonl or .parquet."
_NO_TABLE = (
    "its rows do not split into columns. Check that every quote is closed, and that commas, semicolons or "
    f"tabs separate the cells. {_NAMING}"
)


@contextmanager
def open_columns(path: str | Path, names: Sequence[str]) -> Iterator[dict[str, Column]]:
    """Load the named columns of a file, to be converted one by one inside the block."""
    with database() as db:
        try:
            delimiter = _load(db, Path(path), names)
            if not db.execute("FROM cells LIMIT 1").fetchall():
                raise RitaError("it has no data rows. Check that the export finished.")
        except RitaError as error:
            raise RitaError(f"Cannot read {path}: {error}") from None
        except (duckdb.Error, UnicodeDecodeError) as error:
            raise RitaError(f"Cannot read {path}: {_explain(error)}") from None
        yield {name: Column(db, str(path), name, f"c{i}", delimiter) for i, name in enumerate(names)}


def _explain(error: Exception) -> str:
    """Keep DuckDB's account of the fault, without its advice on options that our users do not have."""
    if re.search("invalid unicode|not utf-8|utf-8. codec|invalid utf", str(error), re.IGNORECASE):
        return f"it is not UTF-8 text. Save it as UTF-8 (a workbook as 'CSV UTF-8'). {_NAMING}"
    if "Error when sniffing" in str(error):
        return _NO_TABLE
    account = re.sub(r"(?s)Original Line:.*\n(?=Value with|Maximum line|Expected Number)", "", str(error))
    account = re.split(r"\n\n|Possible|The search space|Try ", account)[0]
    account = " ".join(account.removeprefix("Invalid Input Error: ").split())[:400]
    return f"{account} Correct that, or export the file again with nothing but data in it."


def _load(db: duckdb.DuckDBPyConnection, path: Path, names: Sequence[str]) -> str | None:
    """Fill the table `cells` with a text column c0, c1, ... per name. Return the delimiter, if any."""
    if not path.is_file():
        raise RitaError("there is no such file. Name one saved file, not a folder or a pipe.")
    source, name = glob.escape(str(path.absolute())), path.name.lower().removesuffix(".gz")
    if name.endswith(".parquet"):
        _load_parquet(db, source, names)
    elif name.endswith((".json", ".jsonl", ".ndjson")):
        _load_json(db, source, names)
    else:
        return _load_delimited(db, source, names)
    return None


def _load_parquet(db: duckdb.DuckDBPyConnection, source: str, names: Sequence[str]) -> None:
    scan = "read_parquet(?, hive_partitioning = false)"
    header = [column[0] for column in db.execute(f"FROM {scan} LIMIT 0", [source]).description]
    cells = ", ".join(f"#{_position(name, header) + 1}::VARCHAR AS c{i}" for i, name in enumerate(names))
    db.execute(f"CREATE TABLE cells AS SELECT {cells} FROM {scan}", [source])


def _load_json(db: duckdb.DuckDBPyConnection, source: str, names: Sequence[str]) -> None:
    scan = "read_json_objects($source, format = 'auto', hive_partitioning = false)"
    found = db.execute(f"SELECT DISTINCT unnest(json_keys(json)) FROM {scan} ORDER BY 1", {"source": source})
    keys = [key for (key,) in found.fetchall()]
    pointers = ["/" + keys[_position(name, keys)].replace("~", "~0").replace("/", "~1") for name in names]
    cells = ", ".join(f"picked[{i + 1}] AS c{i}" for i in range(len(names)))
    db.execute(
        f"CREATE TABLE cells AS SELECT {cells} "
        f"FROM (SELECT json_extract_string(json, $pointers) AS picked FROM {scan})",
        {"source": source, "pointers": pointers},
    )


def _load_delimited(db: duckdb.DuckDBPyConnection, source: str, names: Sequence[str]) -> str:
    sniffer = f"sniff_csv(?, {_DIALECT}, all_varchar = true, strict_mode = false)"
    delimiter, width = db.execute(f"SELECT Delimiter, len(Columns) FROM {sniffer}", [source]).fetchall()[0]
    fields = [f"f{i}" for i in range(width + _SPARE_CELLS)]
    options = {"source": source, "delimiter": delimiter, "fields": dict.fromkeys(fields, "VARCHAR")}
    whole_row = f"concat({', '.join(fields)})"
    rows = f"FROM {_csv_scan(strict=False)} WHERE regexp_matches({whole_row}, '[^\\s\\pZ]')"
    top = db.execute(f"{rows} LIMIT {_HEADER_SEARCH_ROWS}", options).fetchall()
    if not top:
        raise RitaError("it is empty. Check that the export finished.")
    if width == 1:
        raise RitaError(_NO_TABLE)
    header_at, header = _find_header(top, names)
    try:
        positions = [_position(name, header) for name in names]
    except RitaError as error:
        if set(map(_fold, names)) & set(map(_fold, header)):
            raise
        raise RitaError(
            f"{error} Rows were split at {delimiter!r}: if that is wrong, put quotes around the cells that "
            f"hold it. {_NAMING}"
        ) from None
    cells = ", ".join(f"trim(f{at}, $padding) AS c{i}" for i, at in enumerate(positions))
    beyond = ", ".join(fields[len(header) :]) or "NULL"
    db.execute(
        f"CREATE TABLE cells AS SELECT {cells}, concat({beyond}) AS extra, "
        f"regexp_matches({whole_row}, '[\\r\\n]') AS multiline {rows} OFFSET {header_at + 1}",
        options | {"padding": " \t\N{NO-BREAK SPACE}"},
    )
    _check_quotes(db, whole_row, options)
    for row, extra in db.execute("SELECT rowid, extra FROM cells WHERE trim(extra) <> '' LIMIT 1").fetchall():
        raise RitaError(
            f"data row {row + 1} has more cells than the header's {len(header)} ({extra[:60]!r} is left "
            f"over). Put quotes around cells that hold {delimiter!r}, or name every column."
        )
    return str(delimiter)


def _check_quotes(db: duckdb.DuckDBPyConnection, whole_row: str, options: Mapping[str, object]) -> None:
    """Have the strict reader confirm the lenient one, since each alone loses data at a stray quote.

    The lenient one cuts `"a"b` to `a`. The strict one drops all that follows a quote that is never closed,
    which the lenient one shows as a cell of several lines.
    """

    def checksum(*, strict: bool) -> object:
        return db.execute(
            f"SELECT sum(hash({whole_row})) FROM {_csv_scan(strict=strict)}", options
        ).fetchall()

    multiline = db.execute("SELECT rowid FROM cells WHERE multiline LIMIT 1").fetchone()
    try:
        confirmed = checksum(strict=True)
    except duckdb.InvalidInputException as error:
        if multiline or "unterminated quote" in str(error):
            raise
        return  # mixed line endings, which only the strict reader minds
    if multiline and confirmed != checksum(strict=False):
        raise RitaError(
            f"a quote in or after data row {multiline[0] + 1} is never closed. Close it, and double any "
            "quote inside a cell."
        )


def _csv_scan(*, strict: bool) -> str:
    # One thread, because DuckDB pads short rows in parallel only where no cell holds a line break.
    return (
        f"read_csv($source, {_DIALECT}, delim = $delimiter, columns = $fields, auto_detect = false, "
        f"skip = 0, parallel = false, strict_mode = {strict})"
    )


def _find_header(top: Sequence[Sequence[str | None]], names: Sequence[str]) -> tuple[int, list[str]]:
    """The first row with the most wanted names is the header, and whatever is above it a title."""
    wanted = {_fold(name) for name in names}
    rows = [[(cell or "").strip() for cell in row] for row in top]
    at = max(
        range(len(rows)), key=lambda i: (len(wanted & set(map(_fold, rows[i]))), sum(map(bool, rows[i])) > 1)
    )
    header = rows[at]
    while header and not header[-1]:
        header.pop()
    return at, header


def _fold(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def _position(name: str, header: Sequence[str]) -> int:
    """Find a column by its exact name, or else without regard to case, padding and word separators."""
    folded = [_fold(title) for title in header]
    matches = [i for i, title in enumerate(header) if title == name]
    matches = matches or [i for i, title in enumerate(folded) if title == _fold(name)]
    if len(matches) > 1:
        raise RitaError(f"{len(matches)} columns are named {name!r}. Rename all but one.")
    if not matches:
        nearest = difflib.get_close_matches(_fold(name), folded, n=1, cutoff=0)
        hint = f" The nearest is {header[folded.index(nearest[0])][:60]!r}." if nearest else ""
        found = ", ".join(repr(title[:60]) for title in header[:100]) or "none"
        raise RitaError(f"it has no column {name!r}.{hint} Columns found: {found}.")
    return matches[0]
