"""The long form: several metrics, exposures and attributes from one event."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream_rita.config import config_from
from stream_rita.core.errors import RitaError
from stream_rita.core.events.chunks import decode_in_chunks
from stream_rita.core.events.commands import Boundary, decode_command
from stream_rita.core.events.timeline import Timeline
from stream_rita.core.records import Record, Records
from tests.support.batches import copied_in, mapped_by

STAMP_MS = 1_800_000_000_000
METRICS = {
    "correct": {"measure": "mean", "where": {"type": "exercise"}, "value": "result.correct"},
    "seconds": {"measure": "mean", "where": {"type": "exercise"}, "value": "result.seconds"},
    "lessons": {"measure": "sum", "where": {"type": "lesson"}, "value": 1},
}
EXPERIMENTS = {
    "hints": {"arms": ["plain", "visual"], "metric": "correct"},
    "length": {"arms": ["standard", "short"], "metric": "lessons"},
}
SOURCE = {"topic": "events", "fields": {"individual": "u", "id": "id", "arms": "flags"}}
COURSE = {"attributes": {"course": "context.course"}}


def config(metrics=METRICS, experiments=EXPERIMENTS, **source):
    tables = {"metrics": metrics, "experiments": experiments, "source": SOURCE | source}
    return config_from({"project": {"name": "app"}} | tables)


def mapped(events, **settings):
    return mapped_by(config(**settings), [{"u": "u1"} | event for event in events], STAMP_MS)


def outcomes(events, **settings):
    found = copied_in(mapped(events, **settings), "app").values()
    return [{key: each[key] for key in each.keys() - {"individual", "time"}} for each in found]


def test_one_event_gives_its_metrics_arms_and_attributes_in_one_outcome():
    event = {"type": "exercise", "result": {"correct": 0, "seconds": 12}, "context": {"course": "fr"}}
    event["flags"] = {"hints": "visual", "length": None, "dark_mode": "on"}
    assert outcomes([event, {"type": "login"}, {"type": "lesson", "id": 7}], **COURSE) == [
        {
            "values": {"correct": 0, "seconds": 12},
            "arms": {"hints": "visual"},
            "attributes": {"course": "fr"},
        },
        {"values": {"lessons": 1}, "id": 7},
    ]


@pytest.mark.parametrize("flags", [{"length": "short"}, '{"length": "short"}'])
def test_an_event_that_only_names_arms_is_an_exposure(flags):
    event = {"type": "view", "flags": flags, "context": {"course": "fr"}}
    assert outcomes([event, {"flags": {}}, {"flags": []}, {"context": {"course": "fr"}}], **COURSE) == [
        {"type": "enroll", "arms": {"length": "short"}, "attributes": {"course": "fr"}}
    ]


def test_an_exposure_to_undeclared_experiments_is_copied_and_lifts_no_forget():
    ((_, copied),) = mapped([{"flags": {"dark_mode": "on"}}]).batch.records()
    assert b"dark_mode" not in copied
    (chunk,) = decode_in_chunks(Records.of([Record(0, 0, STAMP_MS, copied)]), config().vocabulary)
    events = chunk.events
    assert (events.enrolls, events.arms, events.problems) == ({0: False}, {}, {})


def test_a_bad_part_costs_the_others_nothing_and_is_not_copied():
    half = {
        "type": "exercise",
        "result": {"correct": "private", "seconds": 3},
        "context": {"course": ["private"]},
    }
    events = [half, {"type": "exercise", "flags": {"hints": "plain"}}, {"type": "exercise"}, {"flags": 7}]
    assert outcomes(events, **COURSE) == [
        {"values": {"seconds": 3}},
        {"type": "enroll", "arms": {"hints": "plain"}},
    ]
    result = mapped(events, **COURSE)
    assert (sorted(result.problems), result.skipped) == ([2, 3], 0)
    assert sorted((number, problem.detail.split("`")[1]) for number, problem in result.rejections) == [
        (0, "attributes.course"),
        (0, "values.correct"),
        *((number, f"values.{name}") for number in (1, 2) for name in ("correct", "seconds")),
        (3, "arms"),
    ]


def test_a_list_splits_only_the_metrics_whose_values_are_in_it():
    metrics = METRICS | {name: METRICS[name] | {"where": {}} for name in ("correct", "seconds")}
    lesson = {
        "type": "lesson",
        "id": "e",
        "result": [{"correct": 1, "seconds": 5}, {"correct": 0, "seconds": 9}],
    }
    assert outcomes([lesson], metrics=metrics) == [
        {"values": {"lessons": 1}, "id": "e"},
        {"values": {"correct": 1, "seconds": 5}, "id": "e#0"},
        {"values": {"correct": 0, "seconds": 9}, "id": "e#1"},
    ]


def test_the_sources_own_where_holds_for_every_metric_and_exposure():
    events = [
        {"env": env, "type": kind, "flags": {"hints": "plain"}} for env in "ab" for kind in ("lesson", "x")
    ]
    assert mapped(events, where={"env": "b"}).copied.tolist() == [2, 3]


def test_a_constant_in_quotes_is_refused_since_it_would_be_a_path_that_no_event_has():
    with pytest.raises(RitaError, match="drop the quotes"):
        config(METRICS | {"lessons": {"measure": "sum", "value": "1"}})
    metrics = METRICS | {"lessons": {"measure": "sum", "value": ["1"]}}
    assert outcomes([{"1": 5}], metrics=metrics) == [{"values": {"lessons": 5}}]


EVENTS = st.fixed_dictionaries(
    {"type": st.sampled_from(["exercise", "lesson", "view"])},
    optional={
        "result": st.dictionaries(st.sampled_from(["correct", "seconds"]), st.sampled_from([1, 1e200, "x"])),
        "flags": st.dictionaries(
            st.sampled_from(list(EXPERIMENTS)), st.sampled_from(["plain", "short", "", 3, {}])
        ),
        "context": st.just({"course": "fr"}),
    },
)


@given(st.lists(EVENTS, max_size=5))
def test_what_is_copied_does_not_depend_on_the_other_experiments(events):
    def seen_by_hints(experiments):
        found = outcomes(events, experiments=experiments, **COURSE)
        return [each | {"arms": each.get("arms", {}).get("hints")} for each in found]

    assert seen_by_hints(EXPERIMENTS) == seen_by_hints({"hints": EXPERIMENTS["hints"]})


def test_the_short_form_is_the_long_form_written_out():
    own = {"where": {"type": "done"}, "default": 0, "words": {"right": 1}}
    fields, design = {"individual": "u", "arm": "hint"}, {"arms": ["A", "B"], "enroll": "outcome"}
    source = {"topic": "events", "fields": fields | {"value": "v"}} | own
    short = config_from({"experiment": design | {"name": "app", "measure": "mean"}, "source": source})
    long = config({"value": own | {"measure": "mean", "value": "v"}}, {"app": design}, fields=fields)
    assert short.settings == long.settings == decode_command(long.settings.encode())


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"experiments": {"x": EXPERIMENTS["hints"] | {"eligible": {"course": "fr"}}}}, "source.attributes"),
        ({"metrics": METRICS | {"x": {"measure": "sum", "where": {"a": 1}}}}, "metrics.x: value is missing"),
        ({"fields": {"individual": "u", "value": "v"}}, r"move it to \[metrics.NAME\]"),
        ({"fields": {"individual": "u", "arm": "a"}}, "use source.fields.arms"),
        ({"where": {"type": "exercise"}}, "no event of metrics.lessons"),
        ({"default": 0}, "go with a value"),
    ],
)
def test_a_mapping_that_cannot_work_is_refused(settings, words):
    with pytest.raises(RitaError, match=words):
        config(**settings)


def test_additions_hold_at_once_and_a_change_at_a_boundary_of_an_experiment_that_uses_it():
    first = config(fields={"individual": "u", "id": "id"}).settings
    timeline = Timeline.at_start(first)

    def after(command):
        timeline.accept(Record(0, 0, STAMP_MS, command.encode()))
        return timeline.source

    after(first)
    changed = {"correct": METRICS["correct"] | {"value": "score"}, "views": {"measure": "sum", "value": 1}}
    latest = config(METRICS | changed, **COURSE).settings
    source = after(latest)
    assert (source.fields.arms, list(source.attributes), "views" in source.metrics) == (
        "flags",
        ["course"],
        True,
    )
    assert [change.setting for change in latest.changes_from(timeline.in_force)] == ["metrics.correct.value"]
    assert after(Boundary(experiment="length")).metrics["correct"].value == "result.correct"
    assert after(Boundary(experiment="hints")) == latest.source
