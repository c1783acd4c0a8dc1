"""Turns a loaded column of text into ids or numbers, or names the row that prevents it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import duckdb
import numpy as np
from numpy.typing import NDArray

from stream_rita.core.arrays import Floats
from stream_rita.core.errors import RitaError
from stream_rita.core.mapping.paths import PLACEHOLDERS

HALF_CHARACTER = "\uffff"  # Stands for half a surrogate pair. Unicode reserves it for such internal use.

# In 1,234 or 1.234, the mark may be a decimal mark or a thousands separator.
_EITHER_MARK = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"
# How a spreadsheet saves a long number, dropping its last digits.
ROUNDED_BY_SPREADSHEET = r"\d([.,]\d{1,5})?E\+\d\d"
_ROUNDED_ID = "|".join(
    [
        ROUNDED_BY_SPREADSHEET,
        r"\d[.,]\d{4,5}e\+\d\d",  # printf's %g keeps six digits. R's 1e+05 is exact, and is allowed.
        r"\d([.,]\d+[eE]\+?|[eE]\+)(1[5-9]|[2-9]\d)",  # Floating point keeps about 15.
        r"(9|\d{2,})\d{15}\.0",
    ]
)
_BLANK = "is blank or missing. Fill it in or remove the row."
_NO_ID = "|".join(map(re.escape, sorted(PLACEHOLDERS)))


def _number_pattern(decimal: str, thousands: str) -> str:
    whole = rf"(\d*|[1-9]\d{{0,2}}([{thousands}'\x{{2019}}\pZ]\d{{3}})+)"
    return rf"[+\-\x{{2212}}]?{whole}([{decimal}]\d*)?([eE][+-]?\d+)?"


@dataclass(frozen=True)
class Column:
    """One column of the table `cells`. Each conversion gives a value for every row, in the file's order."""

    db: duckdb.DuckDBPyConnection
    file: str
    name: str
    cell: str  # Its name in the table `cells`.
    delimiter: str | None  # None for JSON and Parquet.
    data_rows: NDArray[np.int64]  # Each row's number in the file, from 1.
    left_out: int = 0  # How many of the file's rows are no longer in the table.

    def ids(self) -> tuple[NDArray[np.object_], NDArray[np.int64]]:
        """As `labels`, but refuses any text that would merge several individuals into one."""
        self.refuse(self.matches(_NO_ID), "stands for a missing id. Fill it in or remove the row.")
        self.refuse(self.matches("```|~~~"), "ends a block of Markdown, and is no id. Remove that line.")
        self.refuse_rounded(self.matches(_ROUNDED_ID))
        return self.labels()

    def labels(self, *, may_be_blank: bool = False) -> tuple[NDArray[np.object_], NDArray[np.int64]]:
        """The distinct texts in sorted order, and each row's index into them."""
        if not may_be_blank:
            self.refuse_blanks()
        self.refuse(
            self.matches(f"(?s).*{HALF_CHARACTER}.*"), "was cut in the middle of a character. Correct it."
        )
        text = f"coalesce({self.cell}, '')"
        self.db.execute("DROP TYPE IF EXISTS label")
        self.db.execute(f"CREATE TYPE label AS ENUM (SELECT DISTINCT {text} FROM cells ORDER BY 1)")
        labels = self.db.execute("SELECT unnest(enum_range(NULL::label)) AS x").fetchnumpy()["x"]
        codes = self._select(f"enum_code({text}::label)::BIGINT")
        return np.where(labels == "", np.array(None), labels), codes

    def numbers(
        self, *, may_be_blank: bool = False, words: Mapping[str, float] | None = None, hint: str = ""
    ) -> Floats:
        """As `parse_values`, but refuses a cell that has no finite value. `hint` ends the message."""
        numbers, blanks = self.parse_values(words), self._blanks()
        if not may_be_blank:
            self.refuse(blanks & np.isnan(numbers), _BLANK + hint)
        self.refuse(
            ~np.isfinite(numbers) & ~blanks,
            f"is not a finite number. Write it like 0.8, true or false, or remove the row.{hint}",
        )
        return numbers

    def parse_values(self, words: Mapping[str, float] | None = None) -> Floats:
        """Numbers and these words, with true or t as 1, and false or f as 0. Anything else is NaN."""
        truths = self.floats(
            f"CASE WHEN lower({self.cell}) IN ('true', 't') THEN 1 "
            f"WHEN lower({self.cell}) IN ('false', 'f') THEN 0 END"
        )
        numbers = np.where(np.isnan(truths), self.parse_numbers(), truths)
        for word, number in (words or {}).items():
            numbers[self.is_one_of([word])] = number
        return numbers

    def is_one_of(self, texts: Sequence[str]) -> NDArray[np.bool_]:
        return self._select(f"list_contains(?, coalesce({self.cell}, ''))", list(texts))

    def parse_numbers(self) -> Floats:
        """NaN where a cell is not a number. The column's other cells decide what 1,234 means."""
        cell = f"trim({self.cell})"
        plain = self.floats(
            f"CASE WHEN NOT contains({self.cell}, '_') THEN try_cast({self.cell} AS DOUBLE) END"
        )
        # Files with semicolons come from countries that write a thousand as 1.000.
        if self.delimiter != ";" and not (np.isnan(plain) & ~self._blanks()).any():
            return plain
        by_point, by_comma = (
            self.floats(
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
            doubtful = self.matches(_EITHER_MARK)
            if self.delimiter != ";" and not uses_comma:
                doubtful &= np.isnan(plain)
            self.refuse(
                doubtful,
                "is ambiguous: its mark may separate decimals or thousands, and no other row shows which. "
                "Save the file with commas between cells, decimal points and no thousands separators.",
            )
        first, second = (by_comma, by_point) if uses_comma else (by_point, by_comma)
        return np.where(np.isnan(first), second, first)

    def _select(self, expression: str, *parameters: object, rows: int | None = None) -> NDArray[Any]:
        query = f"SELECT {expression} AS x FROM cells" + (f" WHERE rowid < {rows}" if rows else "")
        return np.asarray(self.db.execute(query, parameters).fetchnumpy()["x"])

    def floats(self, expression: str, *parameters: object, rows: int | None = None) -> Floats:
        return self._select(f"coalesce(({expression})::DOUBLE, 'NaN')", *parameters, rows=rows)

    def matches(self, pattern: str) -> NDArray[np.bool_]:
        return self._select(f"regexp_full_match(coalesce({self.cell}, ''), ?)", rf"\s*(?:{pattern})\s*")

    def _blanks(self) -> NDArray[np.bool_]:
        return self._select(f"coalesce({self.cell}, '') = ''")

    def _text(self, row: int) -> str:
        return self.db.execute(f"SELECT {self.cell} FROM cells WHERE rowid = ?", [row]).fetchall()[0][0] or ""

    def refuse_blanks(self) -> None:
        self.refuse(self._blanks(), _BLANK)

    def refuse_rounded(self, rounded: NDArray[np.bool_]) -> None:
        self.refuse(
            rounded,
            "is a long number whose last digits a spreadsheet or another program dropped. Export the file "
            "again from its source, with this column as text.",
        )

    def refuse(self, faulty: NDArray[np.bool_], complaint: str) -> None:
        """Raises if any row is faulty, and names the first."""
        if count := int(faulty.sum()):
            self.refuse_row(
                int(faulty.argmax()), complaint + (f" ({count:,} such rows)" if count > 1 else "")
            )

    def refuse_row(self, row: int, complaint: str) -> NoReturn:
        text = self._text(row)
        shown = repr(text[:60]) if text else "the cell"
        raise RitaError(
            f"{self.file}, data row {self.data_rows[row]}, column {self.name!r}: {shown} {complaint}"
        )
