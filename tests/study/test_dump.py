"""Logs that need a mapping: nested fields, words, filters, and dumps of the app's topic."""

import json
import tomllib

import duckdb
import pytest
from typer.testing import CliRunner

from stream_rita.cli import app
from stream_rita.config import config_from
from stream_rita.core.errors import RitaError
from stream_rita.study.dump import read_dump
from stream_rita.study.logfile import read_log

WORDS = """student,time,correct
s1,2024-01-13 09:30:00,right
s2,2024-01-13 09:31:00,wrong
s2,2024-01-13 09:32:00,hint
s3,2024-01-13 09:33:00,
"""
CONFIG = """experiment = { name = "x", arms = ["A", "B"], measure = "mean" }
[source]
topic = "events"
where = { type = "done" }
fields = { individual = "userId", value = "result.correct", time = "ts", arm = "hint" }
"""


def event(user, day, correct, **more):
    return {
        "type": "done",
        "userId": user,
        "ts": f"2024-01-{day}T09:30:00Z",
        "result": {"correct": correct},
    } | more


def lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def rows(log):
    return list(
        zip(log.individuals[log.who].tolist(), log.values.tolist(), log.data_rows.tolist(), strict=True)
    )


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize("value", ["result.correct", "tries.-1.v", "tries.1.v", "text.v", "a.b"])
def test_a_name_may_be_a_path(tmp_path, suffix, value):
    events = [
        event(f"u{v}", 14 - v, bool(v), tries=[{"v": 7}, {"v": v}], text=json.dumps({"v": v}), **{"a.b": v})
        for v in (1, 0)
    ]
    duckdb.read_json(str(lines(tmp_path / "log.jsonl", events))).write_parquet(str(tmp_path / "log.parquet"))
    log = read_log(tmp_path / f"log.{suffix}", individual="userId", time="ts", value=value)
    assert rows(log) == [("u1", 1, 1), ("u0", 0, 2)]


def test_words_are_values_and_other_rows_are_skipped_only_on_request(tmp_path):
    (tmp_path / "words.csv").write_text(WORDS)

    def read(**options):
        return read_log(tmp_path / "words.csv", individual="student", time="time", value="correct", **options)

    log = read(words={"right": 1, "wrong": 0}, skip_missing=True)
    assert (rows(log), log.skipped) == ([("s1", 1, 1), ("s2", 0, 2)], {"without a value": 2})
    with pytest.raises(RitaError, match=r"data row 3.*'hint'.*--skip-missing"):
        read(words={"wrong": 0}, where={"student": ["s2"]})
    log = read(words={"wrong": 0, "": 5}, where={"student": ["s2", "s3"]}, skip_missing=True)
    assert (rows(log), log.skipped) == (
        [("s2", 0, 2), ("s3", 5, 4)],
        {"not matching": 1, "without a value": 1},
    )
    with pytest.raises(RitaError, match=r"No row of .* has 's9' in 'student'"):
        read(where={"student": ["s9"]})


def test_a_dump_is_read_as_the_relay_would(tmp_path):
    source = {
        "topic": "events",
        "fields": {"individual": "userId", "time": "ts", "id": "id", "arms": "flags"},
    }
    metrics = {
        "correct": {"measure": "mean", "where": {"type": "done"}, "value": "result.correct", "range": [0, 1]}
    }
    settings = config_from({"project": {"name": "app"}, "metrics": metrics, "source": source}).settings
    records = [
        [event("u2", 14, False, id=1), event("u1", 13, True, id=1)],
        {"type": "view", "flags": {"x": "A"}},
    ]
    records += [event("u1", 13, True, id=1), event("u3", 13, 7), event("u4", 13, 1, ts=None)]
    path = lines(tmp_path / "dump.jsonl", records)
    with pytest.raises(RitaError, match=r"line 4: .*outside the range"):
        read_dump(path, settings, "correct")
    log = read_dump(path, settings, "correct", skip_missing=True)
    assert (rows(log), log.periods.tolist()) == ([("u1", 1, 1), ("u2", 0, 1)], [1, 2])
    assert log.skipped == {"repeated": 1, "not matching": 1, "out_of_range": 1, "missing_field": 1}


def test_a_dump_is_forecast_like_the_same_log_by_its_columns(tmp_path):
    events = [event(f"u{n}", day, (n * day) % 7 < 4) for n in range(40) for day in range(10, 20)]
    path = lines(tmp_path / "dump.jsonl", [*events, {"type": "view"}])
    (tmp_path / "rita.toml").write_text(CONFIG)
    command = f"simulate --log {path} --config {tmp_path}/rita.toml --seeds 1 --json"
    dumped, named = (
        CliRunner().invoke(app, f"{command} {options}", catch_exceptions=False)
        for options in ("--dump", "--individual userId --time ts --value result.correct --where type=done")
    )
    assert json.loads(dumped.stdout) == json.loads(named.stdout)
    assert "Used 400, and skipped 1 not matching." in dumped.stderr


def test_a_dump_of_equal_values_is_not_blamed_on_an_option_that_it_refuses(tmp_path):
    path = lines(tmp_path / "dump.jsonl", [event("u1", 10, True), event("u2", 11, True)])
    (tmp_path / "rita.toml").write_text(CONFIG)
    result = CliRunner().invoke(app, f"simulate --log {path} --config {tmp_path}/rita.toml --dump")
    said = f"{result.output}{result.exception}"
    assert "Check the log's values" in said and "--value" not in said


def test_a_report_takes_column_names(tmp_path):
    trial = [f"u{n},{day},{'AB'[(n + day) % 2]},0.5,{n * day % 5},x" for n in range(40) for day in range(4)]
    (tmp_path / "usual.csv").write_text(
        "\n".join(["individual,period,arm,probability,response,site", *trial])
    )
    (tmp_path / "own.csv").write_text("\n".join(["id,day,sent,p,steps,site", *trial, "u1,1,C,2,3,y"]))
    names = "--individual id --period day --arm sent --probability p --response steps --where site=x"
    usual, own = (
        json.loads(CliRunner().invoke(app, f"report --json {tmp_path}/{rest}", catch_exceptions=False).stdout)
        for rest in ("usual.csv", f"own.csv {names}")
    )
    assert own["notes"] == ["Rows left out by --where: 1.", *usual["notes"]]
    assert own | {"title": "", "notes": []} == usual | {"title": "", "notes": []}


def test_a_dump_that_is_not_one_record_a_line_says_so(tmp_path):
    (tmp_path / "dump.json").write_text(json.dumps([event("u1", 13, 1)], indent=2))
    with pytest.raises(RitaError, match=r"line 1: .*one whole record on each line"):
        read_dump(tmp_path / "dump.json", config_from(tomllib.loads(CONFIG)).settings, "value")


def test_a_dump_is_replayed_with_the_config_that_will_relay_it(live, tmp_path):
    experiment = live(measure="mean", tables={"source": tomllib.loads(CONFIG)["source"]})
    path = lines(tmp_path / "dump.jsonl", [event("u1", 13, True), {"type": "view"}, event("u2", 14, False)])
    CliRunner().invoke(app, f"replay {path} --dump --config {experiment.path}", catch_exceptions=False)
    assert {each["individual"]: each["value"] for each in experiment.read("outcomes")} == {"u1": 1, "u2": 0}
