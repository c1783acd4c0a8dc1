"""The recipes in the docs, on events in the shapes that their standards describe."""

import re
import tomllib
from pathlib import Path

import pytest

from tests.core.mapping.test_real_events import NINE, NINE_S, results

TEXT = (Path(__file__).parents[3] / "docs/recipes.md").read_text()
RECIPES = dict(re.findall(r"## (.+)\n\n```toml\n([^`]+)```", TEXT))


def statement(actor, verb, id, **result):
    verb = {"id": f"http://adlnet.gov/expapi/verbs/{verb}"}
    return {"id": id, "actor": actor, "verb": verb, "result": result, "timestamp": NINE}


def grade(assignee, id, score):
    graded = {"type": "GradeEvent", "action": "Graded", "actor": "grader", "id": id, "eventTime": NINE}
    return graded | {"object": {"type": "Attempt", "assignee": assignee}, "generated": {"scoreGiven": score}}


def track(id, correct, **who):
    event = {"type": "track", "event": "Exercise Completed", "messageId": id, "timestamp": NINE}
    return event | who | {"properties": {"correct": correct}}


def check(user, event, source="server"):
    common = {"event_type": "problem_check", "time": "2027-01-02T09:00:00.000000+00:00"}
    return common | {"event_source": source, "context": {"user_id": user}, "event": event}


def change(op, id, user, correct):
    row = {"id": id, "user_id": user, "correct": correct}
    return {"before": None, "after": row, "source": {"ts_ms": int(NINE_S * 1000)}, "op": op, "ts_ms": 1}


RECORDS = {
    "xAPI": [
        statement(
            {"account": {"homePage": "https://app.example", "name": "u1"}}, "answered", "a", success=True
        ),
        [
            statement({"mbox": "u2"}, "answered", "b", success=False),
            statement({"mbox": "u2"}, "launched", "c"),
        ],
    ],
    "Caliper": [
        {"sensor": "s", "data": [grade({"id": "u1", "type": "Person"}, "a", 1.0)]},
        {"sensor": "s", "data": [grade("u2", "b", 0.0), {"type": "ViewEvent", "object": "page"}]},
    ],
    "Segment": [
        track("a", True, userId="u1", anonymousId="x"),
        {"batch": [track("b", False, userId=None, anonymousId="u2"), {"type": "identify", "userId": "u1"}]},
    ],
    "Open edX": [
        check("u1", {"success": "correct"}),
        check("u2", {"success": "incorrect"}),
        check("u2", "input_1=choice_0", "browser"),
    ],
    "Debezium": [
        change("c", "a", "u1", True),
        {"schema": {"type": "struct"}, "payload": change("c", "b", "u2", False)},
        change("r", "c", "u3", True),
    ],
}


@pytest.mark.parametrize("name", RECIPES | RECORDS)
def test_a_recipe_copies_its_outcomes_and_skips_the_rest(name):
    source = tomllib.loads(RECIPES[name])["source"]
    first, second = (None, None) if name == "Open edX" else "ab"
    found = results(RECORDS[name], ("individual", "value", "time", "id"), **source)
    assert found == [("u1", 1, NINE_S, first), ("u2", 0, NINE_S, second), "skipped"]
