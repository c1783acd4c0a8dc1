"""Loads the wanted columns of a user's file as text: CSV, TSV, JSON Lines or Parquet.

DuckDB does the reading. Whatever comes from the user reaches it as a bound parameter, never as SQL.
Each loader fills the table `cells`, with one text column c0, c1, ... for each wanted name.
"""

import glob
import gzip
import re
import tempfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import duckdb
import numpy as np

from stream_rita.backends.files.columns import HALF_CHARACTER, Column
from stream_rita.backends.files.database import database
from stream_rita.backends.files.delimited import NAMING_HINT, load_delimited
from stream_rita.backends.files.names import locate
from stream_rita.core.arrays import Mask
from stream_rita.core.errors import RitaError
from stream_rita.core.mapping.paths import index_of

# The group is what to keep: an escaped backslash or a whole surrogate pair. Any other match is half a pair.
_SURROGATE = re.compile(r"\\(?:(\\|ud[89ab]\w\w\\ud[c-f]\w\w)|ud[89a-f][0-9a-f]{2})", re.IGNORECASE)


@contextmanager
def open_columns(
    path: str | Path, names: Sequence[str], where: Mapping[str, Sequence[str]] | None = None
) -> Iterator[dict[str, Column]]:
    """Loads the named columns of a file, to be converted one by one inside the block.

    With `where`, it keeps only the rows in which each of those columns has one of its texts.
    """
    names = [*names, *(where or ())]
    with database() as db:
        try:
            delimiter = _load(db, Path(path), names)
            if not (count := db.table("cells").shape[0]):
                raise RitaError("it has no data rows. Check that the export finished.")
        except RitaError as error:
            raise RitaError(f"Cannot read {path}: {error}") from None
        except (duckdb.Error, UnicodeDecodeError, OSError, EOFError, zlib.error) as error:
            raise RitaError(f"Cannot read {path}: {_explain(error)}") from None
        rows = np.arange(1, count + 1)
        columns = {
            name: Column(db, str(path), name, f"c{i}", delimiter, rows) for i, name in enumerate(names)
        }
        for name, texts in (where or {}).items():
            lack = f"has {' or '.join(map(repr, texts))} in {name!r}. Check --where."
            columns = keep_rows(columns, columns[name].is_one_of(texts), lack)
        yield columns


def keep_rows(columns: dict[str, Column], kept: Mask, lack: str) -> dict[str, Column]:
    """Takes the other rows out of the table. `lack` ends the message if none is left."""
    some = next(iter(columns.values()))
    if not kept.any():
        raise RitaError(f"No row of {some.file} {lack}")
    some.db.register("chosen", {"kept": kept})
    some.db.execute(
        "CREATE OR REPLACE TABLE cells AS SELECT cells.* FROM cells POSITIONAL JOIN chosen WHERE kept"
    )
    rows, left_out = some.data_rows[kept], some.left_out + int((~kept).sum())
    return {name: replace(column, data_rows=rows, left_out=left_out) for name, column in columns.items()}


def _explain(error: Exception) -> str:
    """Keeps DuckDB's account of the fault, without its advice on options that our users do not have."""
    if re.search("invalid unicode|not utf-8|utf-8. codec|invalid utf", str(error), re.IGNORECASE):
        return f"it is not UTF-8 text. Save it as UTF-8 (a workbook as 'CSV UTF-8'). {NAMING_HINT}"
    account = re.sub(r"(?s)Original Line:.*\n(?=Value with|Maximum line|Expected Number)", "", str(error))
    account = re.split(r"\n\n|Possible|The search space|Try ", re.sub(r' in file ".*",', "", account))[0]
    # DuckDB's number for a malformed JSON record can be one too high.
    account = re.sub(r"at byte \d+ in (record/value|line)", "in or just before record", account)
    account = " ".join(account.removeprefix("Invalid Input Error: ").split())[:400]
    return f"{account} Correct that, or export the file again with nothing but data in it."


def _load(db: duckdb.DuckDBPyConnection, path: Path, names: Sequence[str]) -> str | None:
    """Chooses the loader by the file's name. Returns the delimiter, if the format has one."""
    if not path.is_file():
        raise RitaError("there is no such file. Name one saved file, not a folder or a pipe.")
    name = path.name.lower().removesuffix(".gz")
    if name.endswith(".parquet"):
        _load_parquet(db, _source(path), names)
    elif name.endswith((".json", ".jsonl", ".ndjson")):
        try:
            _load_json(db, _source(path), names)
        except (duckdb.InvalidInputException, RitaError):
            with _mended_json(path) as copy:
                _load_json(db, _source(copy), names)
    else:
        return load_delimited(db, _source(path), names)
    return None


def _source(path: Path) -> str:
    """DuckDB takes every path as a glob pattern."""
    return glob.escape(str(path.absolute()))


def _load_parquet(db: duckdb.DuckDBPyConnection, source: str, names: Sequence[str]) -> None:
    scan = "read_parquet($source, hive_partitioning = false)"
    header = [column[0] for column in db.execute(f"FROM {scan} LIMIT 0", {"source": source}).description]
    found, parameters = [locate(name, header) for name in names], {"source": source}
    cells = ", ".join(
        _inside(f"to_json(#{at + 1}) ->> '$'" if rest else f"#{at + 1}::VARCHAR", rest, parameters)
        + f" AS c{i}"
        for i, (at, rest) in enumerate(found)
    )
    db.execute(f"CREATE TABLE cells AS SELECT {cells} FROM {scan}", parameters)


def _pointer(key: str, may_be_item: bool = True) -> str:
    """DuckDB's way to name a key, or an item of a list."""
    index = index_of(key) if may_be_item else None
    return f"$[#{index}]" if index and index < 0 else "/" + key.replace("~", "~0").replace("/", "~1")


def _inside(text: str, keys: list[str], parameters: dict[str, str]) -> str:
    """The SQL that follows these keys into JSON text, or into JSON inside a string.

    It adds its parameters.
    """
    for key in keys:
        parameters[name := f"key{len(parameters)}"] = _pointer(key)
        text = f"json_extract_string(try_cast(({text}) AS JSON), ${name})"
    return text


def _load_json(db: duckdb.DuckDBPyConnection, source: str, names: Sequence[str]) -> None:
    scan = "read_json_objects($source, format = 'auto', hive_partitioning = false)"
    found = db.execute(f"SELECT DISTINCT unnest(json_keys(json)) FROM {scan} ORDER BY 1", {"source": source})
    keys = [key for (key,) in found.fetchall()]
    if not keys:
        raise RitaError("it holds no JSON object with any field. Check that the export finished.")
    places, parameters = [locate(name, keys) for name in names], {"source": source}
    cells = ", ".join(
        f"{_inside(f'picked[{i + 1}]', rest, parameters)} AS c{i}" for i, (_, rest) in enumerate(places)
    )
    db.execute(
        f"CREATE TABLE cells AS SELECT {cells} "
        f"FROM (SELECT json_extract_string(json, $pointers) AS picked FROM {scan})",
        {**parameters, "pointers": [_pointer(keys[at], False) for at, _ in places]},
    )


@contextmanager
def _mended_json(path: Path) -> Iterator[Path]:
    """A copy without the two things that DuckDB cannot read in otherwise good JSON.

    One is a byte-order mark before an array. The other is half a surrogate pair, which JavaScript leaves
    when it cuts a text in the middle of an emoji.
    """
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with (
        opener(path, "rt", encoding="utf-8-sig") as lines,
        tempfile.NamedTemporaryFile("w", encoding="utf-8", prefix="stream-rita-") as copy,
    ):
        for line in lines:
            copy.write(_SURROGATE.sub(lambda found: found[0] if found[1] else HALF_CHARACTER, line))
        copy.flush()
        yield Path(copy.name)
