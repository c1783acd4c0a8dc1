"""What happens to the frozen project. Between them, its chapters use every setting and command."""

import random
import time
from copy import deepcopy

from stream_rita.admin.apply import apply
from stream_rita.backends.connection import Connection
from stream_rita.config import load_config
from tests.faults.relaying import AppTopic
from tests.support.projects import COURSES, random_event
from tests.support.streams import BAD_RECORDS

NAMES = [*(f"u{number}" for number in range(30)), "42", "zoë"]
# Kafka keeps no order between partitions, so nobody has events on both paths.
DIRECT, RELAYED = NAMES[:10], NAMES[10:]
TWO, THREE = ["A", "B"], ["A", "B", "C"]
RARELY = {"cron": "0 3 29 2 *", "timezone": "Europe/Amsterdam"}
METRICS = {
    "correct": {"measure": "mean", "range": [0, 1], "where": {"type": "exercise"}, "value": "result.correct"},
    "rating": {"measure": "level", "where": {"type": "exercise"}, "value": "result.rating"},
    "errors": {"measure": "sum", "goal": "minimize", "where": {"type": "mistake"}, "value": 1},
}
EXPERIMENTS = {
    "hints": {"arms": TWO, "metric": "correct", "enroll": "outcome", "holdout": 0.2, "caliper": 0.05}
    | {"guardrails": ["errors"], "judge": "rating", "salt": "pepper"},
    "tutor": {"arms": THREE, "metric": "correct", "enroll": "outcome", "holdout": 0.3, "default": "B"}
    | {"policy": "pooled", "context": ["course", "paid"]},
    "length": {"arms": TWO, "metric": "rating", "layer": "lesson", "traffic": 0.4, "schedule": RARELY}
    | {"eligible": {"course": ["fr", "es"]}},
    "colour": {"arms": TWO, "metric": "errors", "layer": "lesson", "traffic": 0.4},
}


def first_tables(name):
    fields = {"individual": "userId", "time": "ts", "id": "eventId", "arms": "context.experiments"}
    attributes = {"course": "context.course", "paid": "context.paid"}
    return {
        "source": {"topic": f"{name}.app", "fields": fields, "attributes": attributes},
        "schedule": RARELY,
        "metrics": METRICS,
        "experiments": EXPERIMENTS,
    }


class Story:
    """Holds a live project and its app. Each chapter ends in an open period that has outcomes."""

    def __init__(self, live):
        self._live, self._app, self._rng = live, AppTopic(live), random.Random(0)
        self._tables = deepcopy({"metrics": METRICS, "experiments": EXPERIMENTS})
        self.config_path = live.path

    def until_the_older_checkpoint(self):
        self._live.send(BAD_RECORDS, keyed=False)
        self._app.publish([{"type": "exercise", "userId": "42", "result": {"correct": "yes", "rating": 1}}])
        self._fill()
        self._next_period()
        self._live.command("override", individual="u1", arm="B", experiment="hints")
        self._live.command("override", individual="outsider", arm="B", experiment="length")
        self._live.command("forget", individual="u3")
        self._live.command("nonsense")
        self._next_period()

    def until_the_snapshot(self):
        self._live.command("pause", experiment="hints")
        self._tables["metrics"]["seconds"] = {"measure": "sum"}
        self._apply(
            late={"arms": TWO, "metric": "seconds", "enroll": "outcome"},
            tutor={"arms": [*THREE, "D"]},
            length={"traffic": 0.6},
        )
        self._next_period()
        self._live.command("resume", experiment="hints")
        self._live.command("end", arm="best", experiment="colour")
        self._next_period()
        self._apply(colour=None, tutor={"arms": ["A", "B", "D"]})
        self._live.command("off", experiment="late", why="It is too slow.")
        self._live.boundary(experiment="hints", discard=True)
        self._next_period()

    def until_the_freeze(self):
        self._live.command("override", individual="u2", arm="A", experiment="tutor")
        self._live.command("forget", individual="u4")
        self._next_period()
        self._apply(length={"policy": "pooled", "bounds": [0.1, 0.8]})  # It waits for the next boundary.

    def after_the_freeze(self):
        self._fill()
        self._live.command("on", experiment="late")
        self._live.command("override", individual="u1", arm=None, experiment="hints")
        self._live.command("override", individual="outsider", arm=None, experiment="length")
        self._next_period()
        self._live.send([{"type": "enroll", "individual": "u3"}])
        self._apply(shape={"arms": TWO, "metric": "errors", "layer": "lesson", "traffic": 0.4})
        self._next_period()
        self._live.boundary(experiment="late")
        self._live.send([{"individual": "u5", "values": {"seconds": 3}}])
        self._live.boundary(experiment="late")
        self._live.command("end", arm="best", experiment="tutor")
        self._next_period()

    def _apply(self, **changes):
        """Adds or changes these experiments, or removes those that are None."""
        experiments = self._tables["experiments"]
        for name, change in changes.items():
            if change is None:
                del experiments[name]
            else:
                experiments[name] = experiments.get(name, {}) | change
        self.config_path = self._live.config_file(self._tables)
        assert apply(Connection(load_config(self.config_path)), dry_run=False, on_wait=print).recorded

    def _next_period(self):
        self._live.boundary(experiment="*")
        self._fill()

    def _fill(self):
        """Sends events both straight to the worker and through the relay."""
        rng, now_ms, flags = self._rng, int(time.time() * 1000), [*self._tables["experiments"], "other"]
        self._live.send([random_event(rng, name, now_ms, flags) for name in rng.choices(DIRECT, k=40)])
        self._app.publish([self._app_event(name, flags) for name in rng.choices(RELAYED, k=90)])
        self._live.wait_until(self._app.is_relayed)
        time.sleep(0.002)

    def _app_event(self, name, flags):
        rng, kind = self._rng, self._rng.choice(["exercise", "exercise", "exercise", "mistake", "view"])
        context = {"course": COURSES[NAMES.index(name) % 3], "paid": NAMES.index(name) % 2 == 0}
        if rng.random() < 0.4:
            context["experiments"] = {flag: rng.choice(TWO) for flag in rng.sample(flags, 2)}
        result = {"correct": rng.random() < 0.6, "rating": rng.randrange(20)}
        ids = {"userId": name, "eventId": f"e-{rng.randrange(60)}"}
        return {"type": kind, **ids, "ts": int(time.time() * 1000), "result": result, "context": context}
