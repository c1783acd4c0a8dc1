"""Loads columns of a CSV or TSV file.

DuckDB's sniffer is not used, because its guesses lose rows: it may take the id #1 for a comment, two
apostrophes for quotes, or the rows above a wider one for a title. The user has named the columns, so the
header is the first row that holds those names, and the delimiter is the one that separates them.
"""

import csv
from collections.abc import Iterator, Sequence
from contextlib import suppress
from statistics import median_low
from typing import NamedTuple

import duckdb

from stream_rita.backends.files.names import fold, position
from stream_rita.core.errors import RitaError

NAMING_HINT = "If it is JSON Lines or Parquet, end its name in .jsonl or .parquet."
_QUOTING_HINT = "Put quotes around that whole cell, and double each quote inside it."
_DELIMITERS = ",\t;|"
_HEADER_SEARCH_LINES = 200
_SPARE_CELLS = 8  # Read past the header's end, to notice a row that an unquoted delimiter has shifted.
_PADDING = "' \t\N{NO-BREAK SPACE}'"
# A quoted cell of a TSV that matches both of these has taken in a row. Text indented by tabs does not match.
_LINE_OF_CELLS, _NUMBER_CELL = r"\n[^\t\n]+\t", r"\d\t|\S\t\d"

# One thread, because DuckDB pads short rows in parallel only where no cell holds a line break.
_OPTIONS = (
    "auto_detect = false, header = false, skip = 0, comment = '', null_padding = true, parallel = false, "
    "hive_partitioning = false"
)
# This takes any line ending. Left to expect CRLF, DuckDB drops the character after a lone CR.
_LENIENT = r"strict_mode = false, new_line = '\n'"
# The lines that are not blank. Line breaks are the only delimiter, and quotes mean nothing.
_LINES = (
    f"FROM read_csv($source, {_OPTIONS}, {_LENIENT}, columns = {{line: 'VARCHAR'}}, delim = '\n', "
    "quote = '', escape = '') WHERE regexp_matches(line, '[^\\s\\pZ]')"
)


class _Row(NamedTuple):
    """A row near the top of the file, as one delimiter splits it."""

    lines: int  # The lines of `_LINES` up to and including this row.
    rows: int  # The rows that are not blank, counted likewise.
    delimiter: str
    cells: list[str]  # Without padding, and without the blank cells at its end.
    widest: int  # The most cells in any row so far, blank ones included.


def load_delimited(db: duckdb.DuckDBPyConnection, source: str, names: Sequence[str]) -> str:
    """Fills the table `cells`, and returns the delimiter."""
    top = db.execute(f"{_LINES} LIMIT {_HEADER_SEARCH_LINES}", {"source": source}).fetchall()
    if not top:
        raise RitaError("it is empty. Check that the export finished.")
    header = _find_header([line + "\n" for (line,) in top], names)
    positions = [position(name, header.cells) for name in names]
    if header.delimiter == "\t" and _each_line_is_a_row(db, source, header):
        _load_lines(db, source, header, positions)
    else:
        _load_quoted(db, source, header, positions)
    for row, extra in db.execute("SELECT rowid, extra FROM cells WHERE trim(extra) <> '' LIMIT 1").fetchall():
        raise RitaError(
            f"data row {row + 1} has more cells than the header's {len(header.cells)} ({extra[:60]!r} is "
            f"left over). Put quotes around cells that hold {header.delimiter!r}, or name every column."
        )
    return header.delimiter


def _find_header(lines: list[str], names: Sequence[str]) -> _Row:
    """The first row that has every name. Without one, the row to list when saying which name is missing."""
    wanted = set(map(fold, names))
    tables = [list(_split(lines, delimiter)) for delimiter in _DELIMITERS]
    if complete := [row for rows in tables for row in rows if wanted <= set(map(fold, row.cells))]:
        return min(complete)
    likely = []
    for rows in filter(None, tables):
        usual_width = max(median_low(len(row.cells) for row in rows), 2)  # A title is narrower.
        likely += [row for row in rows if len(row.cells) >= usual_width][:1]
    if not likely:
        raise RitaError(
            f"its rows do not split into columns. Separate cells by commas, semicolons or tabs. {NAMING_HINT}"
        )
    return max(likely, key=lambda row: (len(wanted & set(map(fold, row.cells))), len(row.cells)))


def _split(lines: list[str], delimiter: str) -> Iterator[_Row]:
    reader, rows, widest = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 0, 0
    with suppress(csv.Error):  # A cell is too long for this reader, so the header is above it or nowhere.
        for cells in reader:
            widest = max(widest, len(cells))
            if filled := [i for i, cell in enumerate(cells) if cell.strip()]:
                rows += 1
                trimmed = [cell.strip() for cell in cells[: filled[-1] + 1]]
                yield _Row(reader.line_num, rows, delimiter, trimmed, widest)


def _each_line_is_a_row(db: duckdb.DuckDBPyConnection, source: str, header: _Row) -> bool:
    """Whether the header and every line below it have the same number of delimiters, quoted or not."""
    query = (
        "SELECT count(DISTINCT strlen(line) - strlen(replace(line, $delimiter, ''))) = 1 "
        f"FROM ({_LINES} OFFSET {header.lines - 1})"
    )
    return bool(db.execute(query, {"source": source, "delimiter": header.delimiter}).fetchall()[0][0])


def _load_lines(db: duckdb.DuckDBPyConnection, source: str, header: _Row, positions: list[int]) -> None:
    """Many programs write TSV without quoting, so a quote is text unless it encloses a whole cell."""
    db.execute(
        """CREATE MACRO unquoted(cell) AS if(regexp_full_match(cell, ' *"([^"]|"")*" *'), """
        """replace(trim(cell)[2:-2], '""', '"'), cell)"""
    )
    cells = ", ".join(f"trim(unquoted(f[{at + 1}]), {_PADDING}) AS c{i}" for i, at in enumerate(positions))
    db.execute(
        f"CREATE TABLE cells AS SELECT {cells}, "
        f"""replace(array_to_string(f[{len(header.cells) + 1}:], ''), '""', '') AS extra """
        f"FROM (SELECT split(line, '\t') AS f FROM ({_LINES} OFFSET {header.lines}) "
        """WHERE regexp_matches(line, '[^"\\s\\pZ]'))""",
        {"source": source},
    )


def _load_quoted(db: duckdb.DuckDBPyConnection, source: str, header: _Row, positions: list[int]) -> None:
    """Reads by the usual CSV rules, where a quoted cell may hold delimiters and line breaks."""
    fields = [f"f{i}" for i in range(header.widest + _SPARE_CELLS)]
    options = {"source": source, "delimiter": header.delimiter, "fields": dict.fromkeys(fields, "VARCHAR")}
    whole_row = f"concat_ws(' ', {', '.join(fields)})"
    cells = ", ".join(f"trim(f{at}, {_PADDING}) AS c{i}" for i, at in enumerate(positions))
    db.execute(
        f"CREATE TABLE cells AS SELECT {cells}, concat({', '.join(fields[len(header.cells) :])}) AS extra, "
        f"regexp_matches({whole_row}, '[\\r\\n]') AS multiline, "
        f"multiline AND $delimiter = '\t' AND regexp_matches({whole_row}, '{_LINE_OF_CELLS}') "
        f"AND regexp_matches({whole_row}, '{_NUMBER_CELL}') AS holds_a_row "
        f"{_quoted_rows(strict=False)} WHERE regexp_matches({whole_row}, '[^\\s\\pZ]') OFFSET {header.rows}",
        options,
    )

    def checksum(*, strict: bool) -> object:
        return db.execute(f"SELECT sum(hash({whole_row})) {_quoted_rows(strict=strict)}", options).fetchall()

    multiline, holds_a_row = db.execute(
        "SELECT min(rowid + 1) FILTER (multiline), min(rowid + 1) FILTER (holds_a_row) FROM cells"
    ).fetchall()[0]
    # Two stray quotes are valid CSV, and make one cell of all the rows between them.
    if holds_a_row or (multiline and _each_line_is_a_row(db, source, header)):
        raise RitaError(
            f"a quote in data row {holds_a_row or multiline} opens a cell that takes in the rows below it. "
            + _QUOTING_HINT
        )
    # Either of DuckDB's modes alone loses data at a stray quote. The lenient one cuts `"a"b` to `a`. The
    # strict one drops all that follows an unclosed quote, which the lenient one reads as one long cell.
    try:
        confirmed = checksum(strict=True)
    except duckdb.InvalidInputException as error:
        if multiline or "unterminated quote" in str(error):
            raise
        return  # The line endings are mixed, which only the strict mode refuses.
    if multiline and confirmed != checksum(strict=False):
        raise RitaError(f"a quote in or after data row {multiline} is never closed. {_QUOTING_HINT}")


def _quoted_rows(*, strict: bool) -> str:
    mode = "strict_mode = true" if strict else _LENIENT
    return (
        f"""FROM read_csv($source, {_OPTIONS}, columns = $fields, delim = $delimiter, quote = '"', """
        f"""escape = '"', {mode})"""
    )
