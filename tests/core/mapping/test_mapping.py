import json

import msgspec
import pytest

from stream_rita.config import config_from
from stream_rita.core.errors import RitaError
from tests.support.batches import copied_in, mapped_by

STAMP_MS = 1_800_000_000_000
FIELDS = {"individual": "userId", "value": "result.correct"}
GOOD = {"type": "done", "userId": "u1", "result": {"correct": True}, "email": "private@example.org"}


def mapped(events, fields=FIELDS, where=None, stamp_ms=STAMP_MS, as_worker=False, **settings):
    experiment = {"name": "x", "arms": ["A", "B"], "measure": "mean", "range": [0, 1]}
    source = {"topic": "events", "fields": fields, "where": {"type": "done"} if where is None else where}
    config = config_from({"experiment": experiment, "source": source | settings})
    result = mapped_by(config, events, stamp_ms)
    if as_worker:
        result.check_as_worker(config.vocabulary)
    return result


def outcomes(*arguments, **options):
    return list(copied_in(mapped(*arguments, **options)).values())


def test_only_the_mapped_fields_are_copied():
    fields = FIELDS | {"time": "at", "arm": "hint.style", "id": "uuid"}
    event = GOOD | {"at": "2027-01-01T10:00:00Z", "hint": {"style": "B", "text": "x"}, "uuid": "e1"}
    assert outcomes([event], fields) == [
        {"individual": "u1", "value": True, "arm": "B", "time": 1_798_797_600, "id": "e1"}
    ]


def test_the_records_timestamp_stands_in_for_a_time():
    assert outcomes([GOOD])[0]["time"] == STAMP_MS / 1000
    assert outcomes([GOOD], FIELDS | {"time": "absent"})[0]["time"] == STAMP_MS / 1000
    assert "time" not in outcomes([GOOD], stamp_ms=-1)[0]


@pytest.mark.parametrize("individual", [42, "042", 2**63 + 1, "ü"])
def test_the_individual_is_copied_as_it_is(individual):
    assert outcomes([GOOD | {"userId": individual}])[0]["individual"] == individual


def test_other_events_are_skipped_whatever_their_shape():
    others = [{"type": "login", "result": odd} for odd in ("ok", 3, [1, {}], None, {"correct": {"a": 1}})]
    result = mapped([*others, {"type": ["done"]}, {}, [], b"", GOOD])
    assert (result.records[result.copied[0]], len(result.copied), result.problems) == (9, 1, {})


@pytest.mark.parametrize(
    ("where", "positions"),
    [
        ({}, [0, 1, 2]),
        ({"type": ["done", "quiz"]}, [0, 1]),
        ({"app": {"version": 2}}, [1, 2]),
        ({"app.version": 2, "type": "other"}, [2]),
        ({"app\\.name": "maths"}, [0]),
    ],
)
def test_where(where, positions):
    newer = GOOD | {"app": {"version": 2}}
    events = [GOOD | {"app.name": "maths"}, newer | {"type": "quiz"}, newer | {"type": "other"}]
    assert mapped(events, where=where).copied.tolist() == positions


@pytest.mark.parametrize(
    ("event", "reason", "words"),
    [
        (GOOD | {"userId": None}, "missing_field", "`individual`, from `userId`, is missing"),
        (GOOD | {"userId": {"private": 1}}, "invalid_field", "from `userId`"),
        (GOOD | {"userId": "private" * 99}, "invalid_field", "from `userId`"),
        (GOOD | {"result": "private"}, "missing_field", "`value`, from `result.correct`, is missing"),
        (GOOD | {"result": {"correct": "private"}}, "invalid_field", "not a number"),
        (GOOD | {"result": {"correct": {"private": 1}}}, "invalid_field", "not a number"),
        (GOOD | {"at": "2027-01-01T10:00:00"}, "invalid_field", "`time`, from `at`, has no zone"),
        (GOOD | {"result": {"correct": float("nan")}}, "missing_field", "from `result.correct`"),
        (GOOD | {"userId": "private\ud83d"}, "invalid_json", "UTF-8"),
        ([1], "invalid_json", "not a JSON object"),
        ("private", "invalid_json", "not a JSON object"),
        (7, "invalid_json", "not a JSON object"),
        (GOOD | {"result": '{"correct": private'}, "invalid_json", "`result.correct` goes through text"),
        (b'{"private": ', "invalid_json", "not JSON"),
        (b"\x00\x00\x00\x00\x01private", "invalid_json", "schema_registry"),
        (b'{"type": "done", "userId": "\xffprivate", "result": {"correct": 1}}', "invalid_json", "UTF-8"),
        pytest.param(b'{"private": ' + b"[" * 200_000, "invalid_json", "not JSON", id="deep"),
    ],
)
def test_a_bad_event_is_rejected_alone_and_never_quoted(event, reason, words):
    result = mapped([GOOD, {}, event, GOOD], FIELDS | {"time": "at"})
    assert (result.copied.tolist(), list(result.problems)) == ([0, 3], [2])
    assert result.problems[2].reason == reason
    assert words in result.problems[2].detail
    assert "private" not in result.problems[2].detail


def test_what_json_libraries_emit_in_other_fields_costs_no_outcome():
    sloppy = [GOOD | {"answer": "cut short \ud83d"}, GOOD | {"speed": float("inf")}]
    events = [*sloppy, json.dumps(GOOD).encode("utf-8-sig"), {"type": "login", "speed": float("nan")}]
    result = mapped(events)
    assert (outcomes(events), result.problems) == (outcomes([GOOD]) * 3, {})


def test_ranges_and_arms_are_left_to_the_worker_but_shown_in_a_preview():
    events, fields = (
        [GOOD | {"result": {"correct": 7}, "arm": "A"}, GOOD | {"arm": "C"}],
        FIELDS | {"arm": "arm"},
    )
    assert mapped(events, fields).copied.tolist() == [0, 1]
    problems = mapped(events, fields, as_worker=True).problems
    assert [problems[0].reason, problems[1].reason] == ["out_of_range", "unknown_arm"]


@pytest.mark.parametrize(
    ("fields", "where", "words"),
    [
        (FIELDS | {"value": "result..correct"}, {}, "is not a path"),
        (FIELDS | {"value": ""}, {}, "is not a path"),
        (FIELDS, {"result": "ok"}, "not a single value"),
        (FIELDS, {"type": []}, "a list of those"),
        (FIELDS, {"type": [["done"]]}, "a list of those"),
    ],
)
def test_a_mapping_that_cannot_work_is_refused(fields, where, words):
    with pytest.raises(RitaError, match=words):
        mapped([], fields, where)


def test_a_read_with_a_list_and_no_matching_event_copies_nothing():
    source = {"topic": "events", "fields": {"individual": "userId"}, "where": {"type": "done"}}
    metrics = {"right": {"measure": "mean", "value": "result.correct"}}
    experiments = {"x": {"arms": ["A", "B"], "metric": "right"}}
    tables = {"project": {"name": "x"}, "source": source, "metrics": metrics, "experiments": experiments}
    other = GOOD | {"type": "draft", "result": [{"correct": 1}, {"correct": 0}]}
    result = mapped_by(config_from(tables), [other], STAMP_MS)
    assert (len(result.copied), result.skipped, result.problems) == (0, 2, {})


def test_an_integer_that_the_worker_cannot_read_stays_out_of_the_batch():
    result = mapped([GOOD | {"result": {"correct": 1 - 10**4300}}, GOOD])
    assert (list(copied_in(result)), list(result.problems)) == ([1], [0])
    assert msgspec.json.decode(msgspec.json.encode(result.batch))
