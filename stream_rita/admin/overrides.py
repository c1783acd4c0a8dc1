"""Reads a file of ids, and sends their overrides."""

import re
from collections.abc import Sequence
from itertools import repeat
from pathlib import Path

from stream_rita.backends.connection import Connection
from stream_rita.core.errors import RitaError
from stream_rita.core.events.commands import Override
from stream_rita.core.events.fields import Refused, individual_of

MOST_IDS = 10_000  # Each is a command, which every shard and every follower of `.control` reads.
_LIST_LIMIT_BYTES = 16 * 1024 * 1024
_USE_COLUMN = "For a table with a header, name its column of ids with --column."
_HEADER = r"(?i)((.*[ _-])?(uu)?id|(individual|user|learner|student|account|customer) ?(id|name)?|e-?mail)s?"
# Lines that a plain list must not hold, because an override of a wrong id would go unnoticed.
_FAULTS = {
    r'.*[,;\t"\x00].*|[{#].*': f"is not one plain id. {_USE_COLUMN}",
    _HEADER: f"looks like a header. {_USE_COLUMN}",
    r"\d(\.\d+)?E\+\d+": "was rounded by a spreadsheet. Export the ids as text.",
}


def read_ids(path: Path, column: str | None) -> list[str]:
    """The different ids in a list with one on each line, or in a table's column."""
    if column is None:
        given = _listed_ids(path)
    else:
        from stream_rita.backends.files.tables import open_columns  # Only this needs DuckDB.

        with open_columns(path, [column]) as columns:
            given = columns[column].ids()[0].tolist()
        _refuse_count(path, len(given))
    for each in (ids := list(dict.fromkeys(given))):
        try:
            individual_of(each)
        except Refused as refused:
            raise RitaError(f"{path} has the id {each[:60]!r}: {refused}") from None
    return ids


def _refuse_count(path: Path, count: int) -> None:
    if not 0 < count <= MOST_IDS:
        raise RitaError(f"{path} has {count:,} ids. Give from 1 to {MOST_IDS:,} at a time.")


def _listed_ids(path: Path) -> list[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_LIST_LIMIT_BYTES + 1)
    except OSError as error:
        raise RitaError(f"{path} cannot be read: {error.strerror}. Check the path given to --file.") from None
    except UnicodeDecodeError:
        raise RitaError(f"{path} is not UTF-8 text. Save it as UTF-8. {_USE_COLUMN}") from None
    if len(text) > _LIST_LIMIT_BYTES:
        raise RitaError(f"{path} is over 16 MiB. Give at most {MOST_IDS:,} ids at a time.")
    lines = [line.strip() for line in text.split("\n")]
    _refuse_count(path, len(set(lines) - {""}))
    for number, line in enumerate(lines, 1):
        for pattern, complaint in _FAULTS.items():
            if re.fullmatch(pattern, line[:1000]):
                raise RitaError(f"In line {number} of {path}, {line[:60]!r} {complaint}")
    return list(filter(None, lines))


def send_overrides(connection: Connection, overrides: Sequence[Override]) -> None:
    *others, last = overrides
    connection.sender.send("control", repeat(None, len(others)), (each.encode() for each in others))
    connection.command(last)  # This returns once Kafka holds them all.
