import csv
import gzip
import io
import itertools
import random
from datetime import datetime

import duckdb
import numpy as np
import pytest

from stream_rita.backends.files.tables import open_columns
from stream_rita.backends.files.times import read_times_ms
from stream_rita.core.errors import RitaError

KINDS = {"id": "text", "at": "time", "score": "number"}
CLEAN = "id,at,score\n042,2024-01-13 09:30,0.5\n42,2024-02-01 00:00,1\n"
JSON_LINES = (
    '{"id": "042", "at": 1705138200, "score": "0.5"}\n\n{"score": true, "id": 42, "at": 1706745600000}\n'
)
EXPECTED = {"id": ["042", "42"], "at": [1705138200000, 1706745600000], "score": [0.5, 1.0]}


def read_columns(path, kinds, time_format=None, may_be_blank=False):
    def convert(column, kind):
        if kind == "id":
            return np.take(*column.ids())
        if kind == "text":
            return np.take(*column.labels(may_be_blank=may_be_blank))
        return (
            read_times_ms(column, time_format)
            if kind == "time"
            else column.numbers(may_be_blank=may_be_blank)
        )

    with open_columns(path, list(kinds)) as columns:
        return {name: convert(columns[name], kind) for name, kind in kinds.items()}


def as_lists(path, kinds=KINDS, **options):
    return {name: array.tolist() for name, array in read_columns(path, kinds, **options).items()}


@pytest.fixture
def read(tmp_path):
    def read(content, kinds=KINDS, name=None, **options):
        name = name or ("log.JSONL" if content[:1] == "{" else "log.csv")
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return as_lists(tmp_path / name, kinds, **options)

    return read


@pytest.fixture
def convert(read):
    def convert(kind, cells, delimiter="\t", **options):
        lines = [f"row{delimiter}x", *(f'{row}{delimiter}"{cell}"' for row, cell in enumerate(cells))]
        return read("\n".join(lines), {"x": kind}, **options)["x"]

    return convert


def ms(utc):
    return round(datetime.fromisoformat(utc + "+00:00").timestamp() * 1000)


SAVED = {
    "tabs": CLEAN.replace(",", "\t"),
    "european spreadsheet": "\ufeffsep=;\r\n"
    + CLEAN.replace(",", ";").replace(".", ",").replace("\n", "\r\n"),
    "title": "Scores, spring term\n\n" + CLEAN,
    "padded title": "id,,\n,,\n" + CLEAN,
    "title over many columns": "Scores\n" + "".join("x," * 30 + line for line in CLEAN.splitlines(True)),
    "blank rows": CLEAN.replace("\n", "\n\n,,\n  \n"),
    "header case and padding": CLEAN.replace("id,at,score", " ID , At,SCORE "),
    "mixed line endings": CLEAN.replace("\n", "\r\n", 1),
    "note of two lines": CLEAN.replace("score", "score,note").replace("0.5", '0.5,"a,b\nc,""d"",e"'),
    "header of two lines": CLEAN.replace("score", 'score,"free\ntext"'),
    "more commas than semicolons": CLEAN.replace(",", ";")
    .replace("score", "score;tags")
    .replace("0.5", "0.5;a,b,c,d,e,f"),
    "quoted tabs": 'Scores\n"id"\t"at"\tscore\n"042"\t"2024-01-13 09:30"\t0.5\n""\t""\t""\n42\t2024-02-01\t1',
    "many empty columns": CLEAN.replace("\n", "," * 30 + "\n").replace(",,", ',"a\nb",', 1),
    "tabs with a note of two lines": CLEAN.replace(",", "\t")
    .replace("score", "score\tnote")
    .replace("0.5", '0.5\t"if a:\n\tb"'),
    "json lines": JSON_LINES,
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_files_as_people_save_them(read, content):
    assert read(content) == EXPECTED


@pytest.mark.parametrize("delimiter", ",\t")
def test_any_mix_of_line_endings(read, delimiter):
    for ends in itertools.product(["\n", "\r\n", "\r"], repeat=2):
        assert read(CLEAN.replace(",", delimiter).replace("\n", "{}").format(*ends, "\n")) == EXPECTED


def test_parquet_and_gzip(read, tmp_path):
    rows = "VALUES ('042', TIMESTAMPTZ '2024-01-13 10:30:00+01', 0.5), ('42', '2024-02-01 00:00:00Z', 1)"
    duckdb.connect().sql(f'FROM ({rows}) t(id, "at", score)').write_parquet(str(tmp_path / "log.parquet"))
    assert as_lists(tmp_path / "log.parquet") == EXPECTED
    for name, content in {"log.csv.gz": CLEAN, "log.jsonl.gz": JSON_LINES}.items():
        assert read(gzip.compress(content.encode()), name=name) == EXPECTED
    with pytest.raises(RitaError, match=r"end its name in \.jsonl or \.parquet"):
        read((tmp_path / "log.parquet").read_bytes(), name="log.dat")


def rows_with_notes(notes, delimiter):
    rows = [("id", "note", "score"), *((f"s{i}", note, str(i)) for i, note in enumerate(notes))]
    return "".join(delimiter.join(row) + "\n" for row in rows)


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_properly_quoted_notes_never_change_the_other_cells(read, delimiter):
    rng = random.Random(0)
    pieces = ["a", "b c", '"', '""', ",", ";", "|", "\n", "\r\n", "'", "#", "\\", "\t"]
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL):
        rows = [[f"s{i}", "".join(rng.choices(pieces, k=rng.randrange(6))), i] for i in range(300)]
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([["id", "note", "score"], *rows])
        found = read(text.getvalue(), {"id": "id", "score": "number"})
        assert found == {"id": [row[0] for row in rows], "score": list(range(300))}


STRAY_QUOTES = ["4", '"the cat', "5", "7", '12"', "9"]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("notes", [STRAY_QUOTES, ["4", '"cat" is a noun', "5"], ['"', "a"], ['"a" or "b"']])
def test_a_quote_in_a_tsv_is_text(read, notes, line_end):
    content = rows_with_notes(notes, "\t").replace("\n", line_end)
    assert read(content, {"id": "id", "note": "text", "score": "number"}) == {
        "id": [f"s{i}" for i in range(len(notes))],
        "note": notes,
        "score": list(range(len(notes))),
    }


@pytest.mark.parametrize(
    "content",
    [*(rows_with_notes(STRAY_QUOTES, mark) for mark in ",;|"), rows_with_notes(STRAY_QUOTES, "\t") + "s6\n"],
)
def test_stray_quotes_never_hide_the_rows_between_them(read, content):
    with pytest.raises(RitaError, match="data row 2 opens a cell that takes in the rows below"):
        read(content, {"id": "id", "score": "number"})


@pytest.mark.parametrize("title", ["", "Answers\n", "Answers, spring\n"])
def test_a_data_row_is_not_taken_for_the_header(read, title):
    rows = "student,time,question,answer\ns1,2024-01-13,individual,probability\ns2,2024-01-13,Why,arm\n"
    with pytest.raises(RitaError, match=r"Columns found: 'student', 'time', 'question', 'answer'\.$"):
        read(title + rows, dict.fromkeys(["individual", "period", "arm", "probability"], "text"))


@pytest.mark.parametrize("name", ["log.json", "log.json.gz"])
@pytest.mark.parametrize("form", ["\ufeff[{},{}]", "\ufeff\n[\n{},\n{}\n]\n", "\ufeff{}\n{}\n", "{}\n{}\n"])
@pytest.mark.parametrize("note", ["ok", r"ok \ud83d", r"\uDE00\ud83d\n"])
def test_json_with_a_byte_order_mark_or_half_an_emoji(read, name, form, note):
    content = form.format(rf'{{"id": "\\ud83d", "note": "{note}"}}', r'{"id": "\ud83d\ude00"}').encode()
    content = gzip.compress(content) if name.endswith(".gz") else content
    assert read(content, {"id": "id"}, name) == {"id": [r"\ud83d", "\N{GRINNING FACE}"]}


@pytest.mark.parametrize("missing", [r"\N", "NULL", "null", "NA", "#N/A", "nan", "None", "[object Object]"])
def test_a_word_for_a_missing_id_is_no_individual(convert, missing):
    with pytest.raises(RitaError, match=r"row 2.*stands for a missing id.*2 such rows"):
        convert("id", ["17", missing, missing])
    assert convert("text", [missing]) == [missing]  # An arm may well be called None.


@pytest.mark.parametrize(
    "rounded", ["1,23457E+17", "1.23457e+17", "1e+17", "1.23457e+09", "1.2345678901234568e+17"]
)
def test_a_rounded_id_is_refused(convert, rounded):
    with pytest.raises(RitaError, match=r"row 2.*last digits"):
        convert("id", ["17", rounded])


def test_a_long_id_stored_as_floating_point_is_refused(read, tmp_path):
    duckdb.connect().sql("SELECT 123456789012345678::DOUBLE AS id").write_parquet(str(tmp_path / "a.parquet"))
    with pytest.raises(RitaError, match="last digits"):
        as_lists(tmp_path / "a.parquet", {"id": "id"})
    with pytest.raises(RitaError, match="last digits"):
        read('{"id": 1.23457e+17}', {"id": "id"})


def test_ids_stay_as_written(read, convert):
    ids = ["#1", "'a", "b'", "1e3", "1e+05", "7e42", "Nan", "true", "Zoë", "123456789012345678901234567890"]
    assert convert("id", ids) == ids
    assert read(f'{{"x": {ids[-1]}}}', {"x": "text"}) == {"x": ids[-1:]}


def test_names_are_data(read, tmp_path):
    (tmp_path / "a1 it's.csv").write_text(CLEAN + "other,2024-01-01,0\n")
    assert read(CLEAN, name="a[1]*'s.csv") == EXPECTED
    name = "a'); DROP TABLE cells; --/~$.*"
    assert read(f"x,y,{name}\n1,1,2\n", {name: "number"}) == {name: [2]}
    assert read(f'{{"{name}": 2}}', {name: "number"}) == {name: [2]}


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["TRUE", "false", "-1e-2", "1.234"], [1, 0, -0.01, 1.234]),
        (["t", "f", "T", "F"], [1, 0, 1, 0]),
        (["1,234", "0,333", "true"], [1.234, 0.333, 1]),
        (["1,234", "0.5", "1,000,000.5"], [1234, 0.5, 1000000.5]),
        (["1.234", "1.234,5", "\N{MINUS SIGN}1\N{NO-BREAK SPACE}000,5"], [1234, 1234.5, -1000.5]),
    ],
)
def test_numbers(convert, cells, numbers):
    assert convert("number", cells) == numbers


@pytest.mark.parametrize(
    ("time_format", "times"),
    [
        (None, {"2024-01-02T10:00:00.25+01:00": "2024-01-02T09:00:00.25", "2024-01-02": "2024-01-02T00:00"}),
        (None, {"01/02/2024 9:05": "2024-02-01T09:05", "13/02/2024": "2024-02-13T00:00"}),
        (None, {"1/2/24 1:05 PM": "2024-01-02T13:05", "2/13/24 12:00 AM": "2024-02-13T00:00"}),
        (None, {"01.02.2024 10:00:30": "2024-02-01T10:00:30"}),
        (None, {"Jan 5, 2024 1:05\N{NARROW NO-BREAK SPACE}PM": "2024-01-05T13:05"}),
        (None, {"5-Mar-24": "2024-03-05T00:00"}),
        ("%a, %d %b %Y %H:%M:%S %z", {"Tue, 2 Jan 2024 10:00:00 +0100": "2024-01-02T09:00"}),
        (None, {"1.001": "1970-01-01T00:00:01.001", "100000000000": "1973-03-03T09:46:40"}),
        (None, {"1705138200123456": "2024-01-13T09:30:00.123", "1705138201": "2024-01-13T09:30:01"}),
        (None, {"1705138200123456789": "2024-01-13T09:30:00.123"}),
        (None, {"1705138200000000000": "2024-01-13T09:30", "1705138200001000000": "2024-01-13T09:30:00.001"}),
        (None, {"0": "1970-01-01T00:00", "86400": "1970-01-02T00:00"}),
        (None, {"1.70208e+12": "2023-12-09T00:00", "1702080001000": "2023-12-09T00:00:01"}),
        ("%Y/%m/%d %H:%M %Z", {"2024/07/13 9:30 UTC": "2024-07-13T09:30"}),
        ("%Y/%m/%d %H:%M %Z", {"2024/07/13 9:30 Europe/London": "2024-07-13T08:30"}),
        ("%m/%d/%Y", {"01/02/2024": "2024-01-02T00:00"}),
        ("microseconds", {"1705138200123456": "2024-01-13T09:30:00.123"}),
        ("spreadsheet", {"45304.3958333333": "2024-01-13T09:30"}),
    ],
)
def test_times(convert, time_format, times):
    assert convert("time", times, time_format=time_format) == [ms(utc) for utc in times.values()]


@pytest.mark.parametrize(
    ("kind", "cells", "message"),
    [
        ("number", ["2", "1,234"], "row 2.*'1,234' is ambiguous"),
        ("number", ["2", "1.234"], "row 2.*'1.234' is ambiguous"),
        ("number", ["1", "nan", "1_0", "1e999", "5%"], "row 2.*'nan' is not a finite number.*4 such rows"),
        ("text", ["a", ""], "row 2.*blank"),
        ("time", ["01/02/2024"], "ambiguous.*'%d/%m/%Y' or '%m/%d/%Y'"),
        ("time", ["13/02/24"], "ambiguous.*'%d/%m/%y' or '%y/%m/%d'"),
        ("time", ["13/02/2024", "02/14/2024"], "row 2.*not written like the other rows"),
        ("time", ["2024-01-01", "17", "2024-02-30", "2024-01-01 10:00:00 BST"], "row 2.*3 such rows"),
        ("time", ["13/02/2024", "14/02/24"], "row 2.*1900 and 2200"),
        ("time", ["20240102"], "may be a date or a count"),
        ("time", ["45304.5"], "seconds or spreadsheet"),
        ("time", ["20240113093000"], "give a time format"),
        ("time", ["638407350000000000"], "give a time format"),  # .NET's ticks.
        ("time", ["1705138200", "1.70514E+09"], "row 2.*last digits"),
        ("time", ["1.70514e+09", "1.7052e+09"], "row 1.*last digits"),
        ("time", ["1705138200", "1705138300", "0", "1705238200"], "row 3.*'0'.*missing time"),
        ("time", ["1705138200", "-1", "-1"], "row 2.*missing time.*2 such rows"),
        ("time", ["2024-01-13", "1900-01-01"], "row 2.*missing time"),
        ("time", ["2024-01-13", "2099-12-31", "2024-01-14"], "row 2.*missing time"),
    ],
)
def test_doubtful_cells_are_refused(convert, kind, cells, message):
    with pytest.raises(RitaError, match=message):
        convert(kind, cells, ";")


@pytest.mark.parametrize("zone", ["BST", "AST", "IST", "CEST"])
def test_an_abbreviated_zone_is_refused(convert, zone):
    cells = ["2024/07/13 9:30:00 AM UTC", f"2024/07/13 9:30:00 AM {zone}"]
    with pytest.raises(RitaError, match=r"row 2.*no clear time zone"):
        convert("time", cells, time_format="%Y/%m/%d %I:%M:%S %p %Z")


LONG = CLEAN + "1,2024-01-01,1\n" * 30_000
FAULTY = {
    "no column 'score'. The nearest is 'scores'. Columns found: 'id', 'at'": CLEAN.replace("score", "scores"),
    "Columns found: 'id', 'at', 'mark', 'tags'": "id;at;mark;tags\n1;2024-01-01;1;a,b,c,d,e,f\n",
    "do not split into columns": CLEAN.replace(",", " "),
    "data row 2 has more cells than the header's 3": "id\tat\tscore\t\n1\t0\t1\t\n2\t0\t1\t5\n",
    "2 columns are named 'id'": CLEAN.replace("score", "score,id"),
    "data row 1 has more cells": CLEAN.replace("0.5", "0,5"),
    "data row 3 opens a cell": CLEAN + '"7,2024-01-01,1\n8,2024-01-01,1\n',
    "data row 1 is never closed": CLEAN.replace("score", "score,note").replace("0.5", '0.5,"oops'),
    "data row 30003 opens a cell": LONG + '"7,2024-01-01,1\n8,2024-01-01,1\n',
    "data row 30003 has more cells": LONG + "7,2024-01-01,0,5\n",
    "data row 30003 is never closed": LONG + '"7,2024-01-01,1\n8\n',
    "unterminated quote": LONG + '"7\n"8",2024-01-01,1\n',
    "Line: 4 Value with unterminated quote": CLEAN + '"7"b,2024-01-01,1\n',
    "not UTF-8": CLEAN.encode("utf-16"),
    "Save it as UTF-8": CLEAN.replace("042", "Zoë").encode("cp1252"),
    "is empty": "",
    "no data rows": "id,at,score\n",
    "workbook": b"PK\x03\x04\x14\x00\xb5\x55",
    "no JSON object with any field": "{}",
    "Malformed JSON in or just before record": JSON_LINES + '{"id": ',
    "row 3, column 'id'.*middle of a character": JSON_LINES
    + r'{"id": "a\ud83d", "at": 1705138200, "score": 1}',
    "data row 3, column 'id'": JSON_LINES + '{"at": 1705138200, "score": 1}',
}


@pytest.mark.parametrize("message", FAULTY)
def test_faulty_files_are_refused(read, message):
    with pytest.raises(RitaError, match=message):
        read(FAULTY[message])


def test_a_missing_file_or_a_wrong_time_format_is_named(read, tmp_path):
    with pytest.raises(RitaError, match="no such file"):
        as_lists(tmp_path / "absent.csv")
    with pytest.raises(RitaError, match="'DD/MM/YYYY' is not a time format"):
        read(CLEAN, time_format="DD/MM/YYYY")


def test_blanks_where_the_caller_allows_them(read):
    found = read(CLEAN + ",2024-01-01,\n", may_be_blank=True)
    assert found["id"] == ["042", "42", None]
    np.testing.assert_equal(found["score"], [0.5, 1, np.nan])
