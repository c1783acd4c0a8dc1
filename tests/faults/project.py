"""Grows a trial's one experiment into a project, and goes on changing that."""

import itertools

from stream_rita.admin.apply import apply
from stream_rita.backends.connection import Connection
from stream_rita.config import load_config
from tests.support.live import toml

_OF_METRIC, _OF_PROJECT = ("measure", "goal", "range"), ("name", "shards", "salt")
_LENGTH = {
    "metric": "lessons",
    "guardrails": ["value"],
    "layer": "lesson",
    "enroll": "outcome",
    "holdout": 0.2,
}
_COLOUR = {"metric": "value", "layer": "lesson", "arms": ["red", "blue"]}
# What each change makes of the experiments beside the first. Between them they add an experiment, move the
# traffic both ways, add and remove an arm, and change the policy.
_STAGES = [
    {"length": _LENGTH | {"arms": ["long", "short"], "traffic": 0.3}, "colour": _COLOUR | {"traffic": 0.2}},
    {
        "length": _LENGTH | {"arms": ["long", "short", "tiny"], "traffic": 0.6, "policy": "pooled"},
        "colour": _COLOUR | {"traffic": 0.4},
    },
]


def with_project_fields(event, rng):
    """Until the project declares these names, they are ignored."""
    if rng.random() < 0.7 and "type" not in event:
        return event | {
            "values": {"lessons": rng.randrange(4)},
            "arms": {"colour": rng.choice(_COLOUR["arms"])},
        }
    return event


class Changes:
    """Holds the stage that comes next."""

    def __init__(self, live):
        self._live, self._stages = live, itertools.cycle(_STAGES)

    def apply_next(self):
        live, settings = self._live, self._live.settings
        first = {key: value for key, value in settings.items() if key not in (*_OF_METRIC, "name", "shards")}
        tables = live.tables | {
            "project": {key: settings[key] for key in _OF_PROJECT},
            "metrics": {
                "value": {key: settings[key] for key in _OF_METRIC if key in settings},
                "lessons": {"measure": "sum"},
            },
            "experiments": {
                live.name: first | {"metric": "value", "enroll": "outcome"},
                **next(self._stages),
            },
        }
        path = live.directory / f"{live.name}-project.toml"
        path.write_text("".join(f"{name} = {toml(table)}\n" for name, table in tables.items()))
        assert apply(Connection(load_config(path)), dry_run=False, on_wait=print).recorded
