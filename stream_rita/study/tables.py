"""The one place that reads users' data files: CSV, TSV, JSON Lines and Parquet, plain or gzipped.

DuckDB loads the wanted columns as text, whatever the format, so one set of rules turns cells into numbers
and times. Whatever comes from the user reaches DuckDB as a bound parameter, never as SQL.
"""

import difflib
import glob
import gzip
import re
import shutil
import tempfile
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, NoReturn

import duckdb
import numpy as np
from numpy.typing import NDArray

from stream_rita.core.errors import RitaError

Kind = Literal["text", "number", "time"]
Floats = NDArray[np.float64]

# Only the delimiter is left to the sniffer. Its other guesses lose rows: it may take the id #1 for a comment,
# two apostrophes for quotes, or the rows above a wider one for a title.
_DIALECT = "header = false, comment = '', hive_partitioning = false"
_SNIFFER_LENIENCY = (
    "quote = '\"', skip = 0",
    "quote = '\"'",  # a title
    "quote = '\"', strict_mode = false",  # mixed line endings
    "quote = '\"', null_padding = true",  # rows of different widths
    "quote = '', null_padding = true, strict_mode = false",  # a stray quote
)
_HEADER_SEARCH_ROWS = 100
_SPARE_CELLS = 8  # read past the header's end, to notice a row that an unquoted delimiter has shifted

# 1,234 or 1.234: a thousands separator to some, a decimal mark to others.
_EITHER_MARK = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"
# How a spreadsheet saves a long number, dropping its last digits.
_ROUNDED = r"\d([.,]\d{1,5})?E\+\d\d"

_MILLISECONDS_FROM = 1e11
_UNIT_MS = {"seconds": 1e3, "milliseconds": 1.0, "microseconds": 1e-3, "nanoseconds": 1e-6}
_DAY_MS = 86_400_000
_SPREADSHEET_EPOCH_DAY = 25_569  # 1970-01-01 as a spreadsheet counts days
_SPREADSHEET_DAYS = (36_526, 54_789)  # 2000 to 2050
_TIME_RANGE_MS = (-2_208_988_800_000, 7_258_118_400_000)  # 1900 to 2200

# DuckDB's cast alone is too generous: it reads 01/02/24 as the year 1, and BST as Bangladesh's time.
_ISO = r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z| UTC|[+-]\d\d(:?\d\d)?)?)?"
_NAMED_DATES = ("%d {m} {y}", "%d-{m}-{y}", "%d/{m}/{y}", "{m} %d, {y}", "{m} %d {y}")
_CERTAIN_DATES = [
    *(
        weekday + date.format(m=month, y=year)
        for weekday in ("", "%a, ", "%a ", "%A, ")
        for date in _NAMED_DATES
        for month in ("%b", "%B")
        for year in ("%y", "%Y")
    ),
    *("%d.%m.%y", "%d.%m.%Y", "%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y%m%d"),
]
_DATE_ORDERS = (
    ["%d/%m/%y", "%d/%m/%Y", "%d-%m-%y", "%d-%m-%Y"],
    ["%m/%d/%y", "%m/%d/%Y", "%m-%d-%y", "%m-%d-%Y"],
    ["%y/%m/%d", "%y-%m-%d"],
)
_CLOCKS = [
    "",
    "T%H%M%SZ",
    *(
        gap + clock + zone
        for gap in (" ", ", ", "T")
        for clock in ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%H:%M:%S,%f", "%I:%M %p", "%I:%M:%S %p")
        for zone in ("", "Z", " UTC", " GMT", "%z", " %z")
    ),
]
_MAX_SPELLINGS = 500


def read_columns(
    path: str | Path,
    columns: Mapping[str, Kind],
    *,
    time_format: str | None = None,
    may_be_blank: Collection[str] = (),
) -> dict[str, NDArray[Any]]:
    """Read the named columns in file order: text as objects, numbers as float64, times as int64 Unix ms.

    A blank cell is an error, except in the text and number columns in `may_be_blank` (None and NaN).
    """
    arrays: dict[str, NDArray[Any]] = {}
    with open_columns(path, list(columns)) as found:
        for name, kind in columns.items():
            if kind == "text":
                labels, codes = found[name].labels(may_be_blank=name in may_be_blank)
                arrays[name] = labels[codes]
            elif kind == "number":
                arrays[name] = found[name].numbers(may_be_blank=name in may_be_blank)
            else:
                arrays[name] = found[name].times_ms(time_format)
    return arrays


@contextmanager
def open_columns(path: str | Path, names: Sequence[str]) -> Iterator[dict[str, "Column"]]:
    """Load the named columns of a file, to be converted one by one inside the block."""
    with tempfile.TemporaryDirectory(prefix="stream-rita-") as scratch, _connect(scratch) as db:
        try:
            delimiter = _load(db, Path(path), names, Path(scratch))
            if not db.execute("FROM cells LIMIT 1").fetchall():
                raise RitaError("it has no data rows. Check that the export finished.")
        except RitaError as error:
            raise RitaError(f"Cannot read {path}: {error}") from None
        except (OSError, EOFError, zlib.error) as error:
            cause = getattr(error, "strerror", None) or error
            raise RitaError(f"Cannot read {path}: {cause}. Check the path and the file.") from None
        except (duckdb.Error, UnicodeDecodeError) as error:
            raise RitaError(f"Cannot read {path}: {_explain(error)}") from None
        yield {name: Column(db, str(path), name, f"c{i}", delimiter) for i, name in enumerate(names)}


def _connect(scratch: str) -> duckdb.DuckDBPyConnection:
    db = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            "temp_directory": scratch,
        }
    )
    return db.execute("SET TimeZone = 'UTC'; SET Calendar = 'gregorian'; SET enable_progress_bar = false")


def _explain(error: Exception) -> str:
    """Keep DuckDB's account of the fault, without its advice on options that our users do not have."""
    if re.search("invalid unicode|not utf-8|utf-8. codec|invalid utf", str(error), re.IGNORECASE):
        return "it is not UTF-8 text. Save it as UTF-8 (in a spreadsheet, 'CSV UTF-8')."
    account = re.sub(r"(?s)Original Line:.*\n(?=Value with|Maximum line|Expected Number)", "", str(error))
    account = re.split(r"\n\n|Possible|The search space|Try ", account)[0]
    account = " ".join(account.removeprefix("Invalid Input Error: ").split())[:400]
    return (
        f"{account} Correct that, or export the file again as UTF-8 CSV, TSV, JSON Lines or Parquet, with "
        "every quote closed, one kind of line ending and nothing but data."
    )


def _load(db: duckdb.DuckDBPyConnection, path: Path, names: Sequence[str], scratch: Path) -> str | None:
    """Fill the table `cells` with a text column c0, c1, ... per name. Return the delimiter, if any."""
    if path.exists() and not path.is_file():
        raise RitaError("it is not a regular file. Name one saved file, not a folder or a pipe.")
    if path.suffix.lower() == ".gz":  # DuckDB cannot seek in gzipped Parquet, so unpack every format alike
        with gzip.open(path) as packed, (scratch / "unpacked").open("wb") as unpacked:
            shutil.copyfileobj(packed, unpacked)
        path = scratch / "unpacked"
    with path.open("rb") as file:
        start = file.read(4096)
    source = glob.escape(str(path.absolute()))
    if start.startswith(b"PAR1"):
        _load_parquet(db, source, names)
    elif re.match(rb"(\xef\xbb\xbf)?\s*(\[\s*)?\{", start):
        _load_json(db, source, names)
    elif start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise RitaError("it is a workbook or an archive. Save the sheet as 'CSV UTF-8', or unpack it.")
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
    delimiter, width = _sniff(db, source)
    fields = [f"f{i}" for i in range(width + _SPARE_CELLS)]
    options = {"source": source, "delimiter": delimiter, "fields": dict.fromkeys(fields, "VARCHAR")}
    whole_row = f"concat({', '.join(fields)})"
    rows = f"FROM {_csv_scan(strict=False)} WHERE regexp_matches({whole_row}, '[^\\s\\pZ]')"
    top = db.execute(f"{rows} LIMIT {_HEADER_SEARCH_ROWS}", options).fetchall()
    if not top:
        raise RitaError("it is empty. Check that the export finished.")
    header_at, header = _find_header(top, names)
    cells = ", ".join(f"trim(f{_position(name, header)}, $padding) AS c{i}" for i, name in enumerate(names))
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
    return delimiter


def _sniff(db: duckdb.DuckDBPyConnection, source: str) -> tuple[str, int]:
    """The delimiter and the number of cells in a row, from the strictest sniffing that finds a table."""
    for leniency in _SNIFFER_LENIENCY:
        with suppress(duckdb.InvalidInputException):
            sniffer = f"sniff_csv(?, {_DIALECT}, all_varchar = true, {leniency})"
            query = f"SELECT Delimiter, len(Columns) FROM {sniffer}"
            delimiter, width = db.execute(query, [source]).fetchall()[0]
            if width > 1:
                return delimiter, width
    return ",", 1  # one column, or a fault that reading will name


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
        f"""read_csv($source, {_DIALECT}, quote = '"', escape = '"', delim = $delimiter, """
        f"columns = $fields, auto_detect = false, null_padding = true, parallel = false, "
        f"strict_mode = {strict})"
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


def _number_pattern(decimal: str, thousands: str) -> str:
    whole = rf"(\d*|[1-9]\d{{0,2}}([{thousands}'\x{{2019}}\pZ]\d{{3}})+)"
    return rf"[+\-\x{{2212}}]?{whole}([{decimal}]\d*)?([eE][+-]?\d+)?"


def _first_fit(text: str, dates: Sequence[str]) -> str | None:
    """The first date format, with a clock format after it, that reads this text."""
    date, clock = re.split(r"(?=(?:, |(?<!,) |T)\d+:|T\d{6}|$)", text, maxsplit=1)
    date_format = next((f for f in dates if _fits(date, f)), None)
    clock_format = next((f for f in _CLOCKS if _fits(clock, f)), None)
    if date_format is None or clock_format is None:
        return None
    return date_format + clock_format.replace("%f", "%n")  # DuckDB's %f stops at microseconds


def _fits(text: str, pattern: str) -> bool:
    try:
        datetime.strptime(text, pattern)
    except ValueError:
        return False
    return True


@dataclass(frozen=True)
class Column:
    """One loaded column. Each conversion gives a value for every row, or names the row that prevents it."""

    db: duckdb.DuckDBPyConnection
    file: str
    name: str
    cell: str  # our own name for it in the table `cells`
    delimiter: str | None

    def labels(self, *, may_be_blank: bool = False) -> tuple[NDArray[np.object_], NDArray[np.int64]]:
        """The distinct texts in sorted order, and each row's index into them."""
        if not may_be_blank:
            self._refuse_blanks()
        self._refuse_rounded()
        text = f"coalesce({self.cell}, '')"
        self.db.execute("DROP TYPE IF EXISTS label")
        self.db.execute(f"CREATE TYPE label AS ENUM (SELECT DISTINCT {text} FROM cells ORDER BY 1)")
        labels = self.db.execute("SELECT unnest(enum_range(NULL::label)) AS x").fetchnumpy()["x"]
        codes = self._select(f"enum_code({text}::label)::BIGINT")
        return np.where(labels == "", np.array(None), labels), codes

    def numbers(self, *, may_be_blank: bool = False) -> Floats:
        """Finite numbers, with true and false as 1 and 0."""
        if not may_be_blank:
            self._refuse_blanks()
        numbers = self._parse_numbers()
        truths = self._floats(f"CASE lower({self.cell}) WHEN 'true' THEN 1 WHEN 'false' THEN 0 END")
        numbers = np.where(np.isnan(truths), numbers, truths)
        self._refuse(
            ~np.isfinite(numbers) & ~self._blanks(),
            "is not a finite number. Write it like 0.8, true or false, or remove the row.",
        )
        return numbers

    def times_ms(self, time_format: str | None = None) -> NDArray[np.int64]:
        """Unix milliseconds. `time_format` is a strptime pattern, a unit such as seconds, or spreadsheet."""
        self._refuse_blanks()
        if time_format is None:
            times = self._infer_times()
        elif time_format in _UNIT_MS:
            times = self._parse_numbers() * _UNIT_MS[time_format]
        elif time_format == "spreadsheet":
            times = np.round((self._parse_numbers() - _SPREADSHEET_EPOCH_DAY) * _DAY_MS)
        else:
            times = self._parse_pattern(time_format)
        self._refuse(
            np.isnan(times),
            f"does not match the time format {time_format!r}. Correct the row or the format."
            if time_format
            else "is not a time, or is not written like the other rows. Write it like "
            "2024-01-31T09:30:00Z, or give a time format such as '%d/%m/%Y %H:%M'.",
        )
        self._refuse(
            (times < _TIME_RANGE_MS[0]) | (times >= _TIME_RANGE_MS[1]),
            "is not between the years 1900 and 2200. Correct it, or give a time format such as "
            "microseconds, nanoseconds or '%Y%m%d%H%M%S'.",
        )
        self._refuse_rounded()
        # Round to microseconds first: 1.001 s is a hair under 1001 ms in floating point.
        return np.round(times * 1000).astype(np.int64) // 1000

    def _parse_numbers(self) -> Floats:
        """NaN where a cell is no number. The column's other cells settle what 1,234 means."""
        cell = f"trim({self.cell})"
        plain = self._floats(
            f"CASE WHEN NOT contains({self.cell}, '_') THEN try_cast({self.cell} AS DOUBLE) END"
        )
        # Semicolons come from places that write a thousand as 1.000.
        if self.delimiter != ";" and not (np.isnan(plain) & ~self._blanks()).any():
            return plain
        by_point, by_comma = (
            self._floats(
                f"CASE WHEN regexp_full_match({cell}, ?) THEN try_cast("
                f"translate(regexp_replace({cell}, ?, '', 'g'), ',\N{MINUS SIGN}', '.-') AS DOUBLE) END",
                _number_pattern(decimal, thousands),
                rf"[{thousands}'\x{{2019}}\pZ]",
            )
            for decimal, thousands in (".,", ",.")
        )
        uses_point = (np.isnan(by_comma) & ~np.isnan(by_point)).any()
        uses_comma = (np.isnan(by_point) & ~np.isnan(by_comma)).any()
        if uses_point == uses_comma:
            doubtful = self._matches(_EITHER_MARK)
            if self.delimiter != ";" and not uses_comma:
                doubtful &= np.isnan(plain)
            self._refuse(
                doubtful,
                "is ambiguous: its mark may set off decimals or thousands, and the other rows do not settle "
                "it. Save the file with commas between cells, decimal points and no thousands separators.",
            )
        first, second = (by_comma, by_point) if uses_comma else (by_point, by_comma)
        return np.where(np.isnan(first), second, first)

    def _infer_times(self) -> Floats:
        """The first row decides between numbers and dates, since a number among dates is a mistake."""
        if not self._matches(f"{_number_pattern('.', ',')}|{_number_pattern(',', '.')}")[0]:
            return self._parse_dates()
        numbers = self._parse_numbers()
        if self._matches(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d(\d\d(\d\d)?)?").all():
            self._refuse_row(
                0, "may be a date or a count. Give a time format: '%Y%m%d' or the like, or seconds."
            )
        if ((numbers >= _SPREADSHEET_DAYS[0]) & (numbers < _SPREADSHEET_DAYS[1])).all():
            self._refuse_row(
                0, "may be seconds or a spreadsheet's day number. Give a time format: seconds or spreadsheet."
            )
        return np.where(numbers < _MILLISECONDS_FROM, numbers * 1000, numbers)

    def _parse_dates(self) -> Floats:
        """Read the column in each order of day, month and year, and accept only one complete reading."""
        iso = self._floats(
            f"CASE WHEN regexp_full_match({self.cell}, ?) "
            f"THEN epoch_us(try_cast({self.cell} AS TIMESTAMPTZ)) // 1000 END",
            _ISO,
        )
        if not np.isnan(iso).any():
            return iso
        spellings = self._spellings()
        readings = [np.where(np.isnan(iso), self._strptime(formats), iso) for formats in spellings]
        complete = [times for times in readings if not np.isnan(times).any()]
        for other in complete[1:]:
            self._refuse(
                other != complete[0],
                "is ambiguous: no row settles the order of day, month and year. Give a time format, such as "
                + " or ".join(repr(formats[0]) for formats in spellings)
                + ".",
            )
        return min(readings, key=lambda times: np.isnan(times).sum(), default=iso)

    def _spellings(self) -> list[list[str]]:
        """For each date order, the few formats worth trying on every row, from one cell of each shape."""
        shapes = self.db.execute(
            f"SELECT arg_min({self._tidy}, rowid) FROM cells "
            f"GROUP BY regexp_replace({self.cell}, '\\d', '0', 'g') ORDER BY min(rowid) LIMIT ?",
            [_MAX_SPELLINGS],
        ).fetchall()
        texts = [text for (text,) in shapes]
        spellings: list[list[str]] = []
        for dates in _DATE_ORDERS:
            fits = dict.fromkeys(_first_fit(text, dates + _CERTAIN_DATES) for text in texts)
            formats = [fit for fit in fits if fit]
            if formats and formats not in spellings:
                spellings.append(formats)
        return spellings

    @property
    def _tidy(self) -> str:
        return f"trim(regexp_replace({self.cell}, '[\\s\\pZ]+', ' ', 'g'))"

    def _parse_pattern(self, pattern: str) -> Floats:
        try:
            if "%" in pattern:
                return self._strptime([pattern])
        except duckdb.Error:
            pass
        raise RitaError(
            f"{pattern!r} is not a time format. Give a strptime pattern such as '%d/%m/%Y %H:%M', "
            f"or one of {', '.join(_UNIT_MS)}, spreadsheet."
        )

    def _strptime(self, formats: list[str]) -> Floats:
        # One call a format: given a list, DuckDB carries a row's UTC offset over to rows that have none.
        attempts = ", ".join([f"epoch_us(try_strptime({self._tidy}, ?))"] * len(formats))
        return self._floats(f"coalesce({attempts}) // 1000", *formats)

    def _select(self, expression: str, *parameters: object) -> NDArray[Any]:
        return np.asarray(
            self.db.execute(f"SELECT {expression} AS x FROM cells", parameters).fetchnumpy()["x"]
        )

    def _floats(self, expression: str, *parameters: object) -> Floats:
        return self._select(f"coalesce(({expression})::DOUBLE, 'NaN')", *parameters)

    def _matches(self, pattern: str) -> NDArray[np.bool_]:
        return self._select(f"regexp_full_match(coalesce({self.cell}, ''), ?)", rf"\s*(?:{pattern})\s*")

    def _blanks(self) -> NDArray[np.bool_]:
        return self._select(f"coalesce({self.cell}, '') = ''")

    def _text(self, row: int) -> str:
        return self.db.execute(f"SELECT {self.cell} FROM cells WHERE rowid = ?", [row]).fetchall()[0][0] or ""

    def _refuse_blanks(self) -> None:
        self._refuse(self._blanks(), "is blank or missing. Fill it in or remove the row.")

    def _refuse_rounded(self) -> None:
        if self.delimiter:
            self._refuse(
                self._matches(_ROUNDED),
                "is a long number whose last digits a spreadsheet dropped. Export the file again from its "
                "source, with this column as text.",
            )

    def _refuse(self, faulty: NDArray[np.bool_], complaint: str) -> None:
        if count := int(faulty.sum()):
            self._refuse_row(
                int(faulty.argmax()), complaint + (f" ({count:,} such rows)" if count > 1 else "")
            )

    def _refuse_row(self, row: int, complaint: str) -> NoReturn:
        text = self._text(row)
        shown = repr(text[:60]) if text else "the cell"
        raise RitaError(f"{self.file}, data row {row + 1}, column {self.name!r}: {shown} {complaint}")
