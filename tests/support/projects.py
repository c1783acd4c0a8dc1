"""Seeded projects in the long form, with logs in which their settings change."""

import copy
import json
import random
from dataclasses import dataclass

from tests.support.driver import settings_of
from tests.support.project_reference import Command
from tests.support.reference import Event
from tests.support.streams import START_MS

ARMS, COURSES = ["A", "B"], ["fr", "es", "de"]
METRICS = {
    "correct": {"measure": "mean", "range": [0, 1]},
    "rating": {"measure": "level"},
    "errors": {"measure": "sum", "goal": "minimize"},
}


@dataclass(frozen=True)
class Apply:
    timestamp_ms: int
    tables: dict

    @property
    def value(self):
        return settings_of(self.tables).encode()


def tables_of(shards=1, metrics=METRICS, **experiments):
    designs = {name: {"arms": ARMS, "metric": "correct"} | design for name, design in experiments.items()}
    return {"project": {"name": "app", "shards": shards}, "metrics": metrics, "experiments": designs}


def exposure(individual, **arms):
    return {"type": "enroll", "individual": individual, "arms": arms}


def members_of(driver, experiment):
    return {each["individual"] for each in driver.decisions if each["experiment"] == experiment}


def random_project(seed, shards=1, experiments=4, records=900, individuals=25):
    """Returns the first tables and the log. Experiments e0, e1 and so on begin, and `late` is added."""
    rng = random.Random(f"project {seed}")
    names = [f"e{number}" for number in range(experiments)]
    first = tables = tables_of(shards, **{name: random_design(rng) for name in names})
    log = []
    for step in range(1, records):
        now_ms, kind = START_MS + 1000 * step, rng.random()
        running, individual = list(tables["experiments"]), f"u{rng.randrange(individuals)}"
        if step == records // 3:
            tables = copy.deepcopy(tables)
            tables["metrics"]["seconds"] = {"measure": "sum"}
            tables["experiments"]["late"] = random_design(rng) | {"metric": "seconds"}
            log.append(Apply(now_ms, tables))
        elif kind < 0.01:
            tables = copy.deepcopy(tables)
            tables["experiments"][rng.choice(running)] |= changeable_settings(rng)
            log.append(Apply(now_ms, tables))
        elif kind < 0.05:
            command = rng.choice(["boundary"] * 4 + ["off", "on", "on", "on"])
            everyone = ["*"] * 4 * (command == "boundary")
            log.append(Command(now_ms, {"type": command, "experiment": rng.choice(running + everyone)}))
        elif kind < 0.053:
            log.append(Command(now_ms, {"type": "forget", "individual": individual}))
        else:
            event = random_event(rng, individual, now_ms, [*names, "late", "another flag"])
            log.append(Event(json.dumps(event).encode(), now_ms, individual.encode()))
    return first, log


def random_design(rng):
    metric, *others = rng.sample(list(METRICS), 3)
    fixed = {"arms": ARMS, "metric": metric, "holdout": rng.choice([0, 0.2]), "default": rng.choice(ARMS)}
    return fixed | {"guardrails": others[: rng.randrange(3)]} | changeable_settings(rng)


def changeable_settings(rng):
    return {
        "enroll": rng.choice(["exposure", "exposure", "outcome"]),
        "eligible": rng.choice([{}, {}, {"course": ["fr"]}, {"course": ["fr", "es"], "paid": [True]}]),
        "traffic": rng.choice([1, 1, 0.5, 0.2]),
        "caliper": rng.choice([None, 0.05]),
        "bounds": rng.choice([[0.05, 0.95], [0.2, 0.7]]),
    }


def random_event(rng, individual, now_ms, flags):
    kind = rng.choices(["outcome", "enroll", "forget"], [90, 9, 0.5])[0]
    event = {"type": kind, "individual": individual}
    if rng.random() < 0.5:
        event["arms"] = {flag: rng.choice(ARMS * 10 + ["Z"]) for flag in rng.sample(flags, rng.randint(1, 3))}
    if rng.random() < 0.3:
        attributes = [("course", rng.choice(COURSES)), ("paid", rng.random() < 0.7)]
        event["attributes"] = dict(rng.sample(attributes, rng.randint(1, 2)))
    if kind == "outcome":
        metrics = rng.sample([*METRICS, "seconds", "undeclared"], rng.randint(1, 4))
        event["values"] = {
            key: rng.choice([0, 1, round(rng.random(), 3)] * 5 + [7, "bad"]) for key in metrics
        }
        optional = {"id": f"e-{rng.randrange(10)}", "time": now_ms - 1000 * rng.randrange(100) + 500}
        event |= {key: value for key, value in optional.items() if rng.random() < 0.4}
    return event
