"""Events in the shapes that real apps and tools send."""

import json
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream_rita.config import config_from
from stream_rita.core.errors import RitaError
from stream_rita.core.events.commands import decode_command
from stream_rita.core.mapping.events import MOST_EVENTS
from tests.support.batches import copied_in, mapped_by

NINE = "2027-01-02T09:00:00Z"
NINE_S = datetime.fromisoformat(NINE).timestamp()
STAMP_S = NINE_S + 86_400
SHORT = {"individual": "u", "value": "v"}


def config(arms=("A", "B"), **source):
    experiment = {"name": "x", "arms": arms, "measure": "mean"}
    return config_from({"experiment": experiment, "source": {"topic": "events"} | source})


def results(records, show=("individual", "value"), **source):
    """For each event, some fields of its outcome, or why it has none."""
    mapped = mapped_by(config(**source), records, int(STAMP_S * 1000))
    found = ["skipped"] * len(mapped.records)
    for number, outcome in copied_in(mapped).items():
        found[number] = tuple(map(outcome.get, show)) if len(show) > 1 else outcome.get(show[0])
    for number in mapped.no_arm:
        found[number] = "no_arm"
    for number, problem in mapped.problems.items():
        found[number] = problem.reason
    assert found.count("skipped") == mapped.skipped
    return found


def test_a_record_may_be_a_list_of_events_or_json_in_a_string():
    u1, u2, u3, u4 = (
        {"actor": {"name": f"u{n}"}, "verb": {"id": "answered"}, "result": {"success": n != 2}}
        for n in (1, 2, 3, 4)
    )
    source = {
        "where": {"verb.id": "answered"},
        "fields": {"individual": "actor.name", "value": "result.success"},
    }
    assert results([u1, [u2, u3], json.dumps(u4)], **source) == [("u1", 1), ("u2", 0), ("u3", 1), ("u4", 1)]
    assert results([[u1, 7, {}], []], **source) == [("u1", 1), "invalid_json", "skipped", "skipped"]


def test_a_list_on_the_way_to_the_value_holds_an_event_in_each_item():
    grades = [{"type": "Grade", "who": f"u{n}", "got": {"score": 2 - n}} for n in (1, 2)]
    record = {"sendTime": NINE, "data": [*grades, {"type": "View"}]}
    fields = {"individual": "data.who", "value": "data.got.score", "time": "sendTime"}
    found = results([record], ("individual", "value", "time"), where={"data.type": "Grade"}, fields=fields)
    assert found == [("u1", 1, NINE_S), ("u2", 0, NINE_S), "skipped"]


def test_the_items_of_one_record_are_not_repeats_of_each_other():
    record = {"u": "u1", "id": "e", "answers": [{"v": 1, "id": "a"}, {"v": 0, "id": "a"}]}
    fields = {"individual": "u", "value": "answers.v"}
    assert results([record], ["id"], fields=fields | {"id": "id"}) == ["e#0", "e#1"]
    assert results([record], ["id"], fields=fields | {"id": "answers.id"}) == ["a", "a"]


def test_each_names_a_list_of_whole_events_that_only_some_records_have():
    records = [{"u": "u1", "v": 1}, {"body": {"batch": [{"u": "u2", "v": 0}, {"u": "u3", "v": 1}]}}]
    records.append({"u": "u4", "v": 0, "body": {"text": "hello"}})
    assert results(records, each="body.batch", fields=SHORT) == [("u1", 1), ("u2", 0), ("u3", 1), ("u4", 0)]


@pytest.mark.parametrize(
    ("path", "found"),
    [
        ("tries.0.v", ("u1", 0)),
        ("tries.-1.v", ("u1", 1)),
        ("tries.2.v", "missing_field"),
        ("by.0", ("u1", 5)),
    ],
)
def test_a_number_in_a_path_picks_an_item(path, found):
    record = {"u": "u1", "tries": [{"v": 0}, {"v": 1}], "by": {"0": 5}}
    assert results([record], fields=SHORT | {"value": path}) == [found]


def test_a_path_that_cannot_be_followed_rejects_unless_another_condition_rules_the_event_out():
    event = {"u": "u1", "v": 1, "type": "done", "tags": [{"name": "quiz"}]}
    where = {"tags.name": "quiz", "type": "done"}
    assert results([event, event | {"type": "login"}], where=where, fields=SHORT) == [
        "invalid_json",
        "skipped",
    ]
    assert results([event], fields=SHORT | {"arm": "tags.name"}) == ["invalid_json"]


def test_a_path_goes_into_json_in_a_string():
    record = {"op": "c", "after": json.dumps({"user": "u1", "score": 1})}
    fields = {"individual": "after.user", "value": "after.score"}
    assert results([record, {"op": "d", "after": None}], where={"op": "c"}, fields=fields) == [
        ("u1", 1),
        "skipped",
    ]


def test_a_url_is_one_key():
    url = "https://app.example/xapi/hint.style"
    event = {"u": "u1", "v": 1, "context": {"extensions": {url: "B"}}}
    where = {"context": {"extensions": {url: ["A", "B"]}}}
    for path in (f"context.extensions.{url}", "context.extensions." + url.replace(".", "\\.")):
        assert results([event], ["arm"], where=where, fields=SHORT | {"arm": path}) == ["B"]


def test_a_default_stands_in_for_the_false_that_protobuf_leaves_out():
    events = [{"u": "7", "v": True}, {"u": "7"}]
    assert results(events, fields=SHORT) == [("7", 1), "missing_field"]
    assert results(events, fields=SHORT, default=0) == [("7", 1), ("7", 0)]


def test_words_stand_for_numbers():
    server = [
        {"from": "server", "u": 7, "event": {"success": word}} for word in ("correct", "incorrect", "odd")
    ]
    browser = [{"from": "browser", "u": 7, "event": event} for event in ("input_1=choice_0", ["a", "b"])]
    source = {"where": {"from": "server"}, "fields": SHORT | {"value": "event.success"}}
    found = results(server + browser, words={"correct": 1, "incorrect": 0}, **source)
    assert found == [(7, 1), (7, 0), "invalid_field", "skipped", "skipped"]


def test_a_placeholder_is_nobody_and_the_next_path_is_tried():
    events = [{"u": "u1", "anon": "a0"}, {"u": None, "anon": "a1"}, {"u": "", "anon": "a2"}]
    events += [{"u": "undefined", "anon": "a3"}, {"u": "undefined"}, {"u": "[object Object]"}]
    found = results(events, ["individual"], fields=SHORT | {"individual": ["u", "anon"]}, default=1)
    assert found == ["u1", "a1", "a2", "a3", "missing_field", "missing_field"]


def test_a_placeholder_is_no_id():
    events = [{"u": "u1", "v": 1, "i": id} for id in ("e", "", "undefined", 0)]
    assert results(events, ["id"], fields=SHORT | {"id": "i"}) == ["e", None, None, 0]


def test_an_event_without_an_arm_is_counted_and_not_copied():
    events = [{"u": "u1", "v": 1, "a": arm} for arm in ("A", None, "", False, "undefined", 0, "None")]
    found = results([*events, {"u": "no value"}], ["arm"], arms=["A", "None"], fields=SHORT | {"arm": "a"})
    assert found == ["A", "no_arm", "no_arm", "no_arm", "no_arm", 0, "None", "no_arm"]


@pytest.mark.parametrize(
    ("time", "found"),
    [
        *((int(NINE_S * unit), NINE_S) for unit in (1, 10**3, 10**6, 10**9)),
        (str(int(NINE_S * 1000)), NINE_S),
        ("2027-01-02T18:00:00+09:00[Asia/Seoul]", NINE_S),
        ("2027-01-02 09:00:00 UTC", NINE_S),
        (20270102090000, "invalid_field"),
        ("2027-01-02T09:00:00", "invalid_field"),
        # Zeros stand for no time.
        *((zero, STAMP_S) for zero in ("", 0, "0", "0001-01-01T00:00:00Z", "1970-01-01T00:00:00Z")),
        # Nothing happened after its record was written.
        ("2027-01-04T09:00:00Z", STAMP_S),
        (STAMP_S + 1, STAMP_S),
    ],
)
def test_times(time, found):
    events = [{"u": "u1", "v": 1, "t": NINE}, {"u": "u1", "v": 1, "t": time}]
    assert results(events, ["time"], fields=SHORT | {"time": "t"}) == [NINE_S, found]


def test_a_timezone_is_for_times_that_name_none():
    times = ["2027-01-02 10:00:00", NINE, "1701011200000"]
    events = [{"u": "u1", "v": 1, "t": time} for time in times]
    found = results(events, ["time"], fields=SHORT | {"time": "t"}, timezone="Europe/Amsterdam")
    assert found == [NINE_S, NINE_S, 1701011200]


def test_one_record_cannot_multiply_without_limit():
    fields = {"individual": "u", "value": "items.v"}
    assert len(results([{"u": "u1", "items": [{"v": 1}] * MOST_EVENTS}], fields=fields)) == MOST_EVENTS
    assert results([{"u": "u1", "items": [{"v": 1}] * (MOST_EVENTS + 1)}], fields=fields) == ["too_large"]
    assert results([{"u": "u" * 3000, "items": [{"v": 1}] * 9000}], fields=fields) == ["too_large"]


JSON = st.recursive(
    st.sampled_from([None, True, 1, 0.5, "", "A", "u1", "{", '{"v": 1}', NINE]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(list("uvrat0")), inner),
    max_leaves=12,
)


@given(st.lists(st.fixed_dictionaries({"u": st.just("u1")}, optional=dict.fromkeys("rat", JSON)), max_size=4))
def test_an_event_has_the_same_fate_alone_in_a_batch_and_in_a_list(events):
    source = {"fields": {"individual": "u", "value": ["r.v", "r.a.0"], "time": "t.t"}, "default": 3}
    alone = [found for event in events for found in results([event], **source)]
    assert results(events, **source) == alone
    assert [found for event in events for found in results([[event]], **source)] == alone


def test_every_setting_survives_being_recorded():
    source = {
        "fields": SHORT | {"individual": ["u", "anon"]},
        "where": {"n": [1, True, "1"]},
        "each": "batch",
    }
    settings = config(**source, default=0, words={"right": 1}, timezone="Asia/Seoul").settings
    assert decode_command(settings.encode()) == settings


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ({"fields": SHORT | {"individual": []}}, "a list of paths"),
        ({"fields": SHORT | {"value": True}}, "give a path"),
        ({"fields": SHORT | {"value": "data.v"}, "each": "data"}, "paths start inside an event"),
        ({"fields": SHORT, "each": ""}, "is not a path"),
        ({"fields": SHORT, "words": {"right": "yes"}}, "source.words.right"),
        ({"fields": SHORT, "default": float("nan")}, "source.default"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(source, words):
    with pytest.raises(RitaError, match=words):
        config(**source)
