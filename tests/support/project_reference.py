"""The contract of a project, one event and one experiment at a time, sharing no code with the product.

It follows one two-armed RITA experiment through the whole log, and never looks at another. So whatever
agrees with it also keeps the promise that experiments do not touch each other. Besides the draws that
`Reference` reads from the decisions, it is given `bucket_of`, the draw behind `traffic`.
"""

import json
import math
from collections import defaultdict
from dataclasses import dataclass

from tests.support.reference import DEFAULTS, Event, Reference, compare, milliseconds

AT_BOUNDARY = ("bounds", "caliper", "min_ranked")
# Whether a record that this experiment cannot use is `rejected` or `unrelated` depends on the others.
OWN_FATES = ("applied", "wrong_arm", "late", "repeat", "outside", "off")


@dataclass(frozen=True)
class Command:
    timestamp_ms: int
    body: dict

    @property
    def value(self):
        return json.dumps(self.body).encode()


def check_experiment(name, tables, log, decisions, summaries, fates, bucket_of):
    """`log` has `Event`s, `Command`s, and entries whose `tables` are newly applied settings."""
    reference = ExperimentReference(name, [d for d in decisions if d["experiment"] == name], bucket_of)
    reference.apply(tables)
    for entry in log:
        reference.take(entry)
    assert not any(reference.published.values()), f"{name} has decisions without a cause"
    summaries = [summary for summary in summaries if summary["experiment"] == name]
    for actual, expected in zip(summaries, reference.summaries, strict=True):
        compare(actual, expected, f"summary {expected['period']} of {name}")
    for fate in OWN_FATES:
        assert fates[fate] == reference.fates[fate], f"{name} has {fates}, expected {reference.fates}"
    assert fates.total() == reference.fates.total(), f"the fates of {name} do not add up"
    return reference


class ExperimentReference(Reference):
    def __init__(self, name, decisions, bucket_of):
        super().__init__({"arms": []}, decisions)
        self.name, self.bucket_of = name, bucket_of
        self.metrics, self.attributes, self.ids = {}, defaultdict(dict), defaultdict(set)
        self.last_decision = {}
        self.off_ms = self.on_ms = -math.inf

    @property
    def is_off(self):
        return self.on_ms == math.inf

    @property
    def default(self):
        return self.settings.get("default", self.arms[0])

    def apply(self, tables):
        self.metrics = tables["metrics"]
        if design := tables["experiments"].get(self.name):
            self.next_settings = DEFAULTS | design | self.metrics[design["metric"]]
            waiting = {key: self.settings[key] for key in AT_BOUNDARY if self.arms}
            self.settings, self.arms = self.next_settings | waiting, design["arms"]

    def take(self, entry):
        if isinstance(entry, Event):
            fate = self.take_event(entry)
            self.fates.update([fate] if self.arms else [])
        elif not isinstance(entry, Command):
            self.apply(entry.tables)
        elif entry.body["type"] == "forget":
            self.forget(entry.body["individual"], entry.timestamp_ms)
        elif self.arms and entry.body["experiment"] in (self.name, "*"):
            getattr(self, f"take_{entry.body['type']}")(entry.timestamp_ms)

    def take_boundary(self, time_ms):
        self.boundary_ms, self.settings = time_ms, self.next_settings
        self.close()

    def take_off(self, time_ms):
        if not self.is_off:
            self.off_ms, self.on_ms = time_ms, math.inf
            self.credited.clear()
            for name, person in self.people.items():
                expected = {"arm": self.default, "reason": "off", "switched": person.arm != self.default}
                compare(super().next_decision(name), expected, f"{name} at off")

    def take_on(self, time_ms):
        if self.is_off:
            self.on_ms = time_ms
            for name, person in self.people.items():
                person.switched_ms, person.level, person.level_ms = time_ms, None, -math.inf
                expected = {key: self.last_decision[name][key] for key in ("arm", "probabilities", "reason")}
                expected |= {"period": self.period, "switched": person.arm != self.default}
                compare(self.next_decision(name), expected, f"{name} at on")

    def next_decision(self, name):
        self.last_decision[name] = super().next_decision(name)
        return self.last_decision[name]

    def forget(self, name, time_ms):
        for known in (self.people, self.credited, self.attributes, self.ids):
            known.pop(name, None)
        self.forgotten_ms[name] = time_ms

    def take_event(self, record):
        event = json.loads(record.value)
        name, kind, arms = event["individual"], event.get("type", "outcome"), event.get("arms", {})
        values = {key: value for key, value in event.get("values", {}).items() if key in self.metrics}
        if kind == "forget":
            self.forget(name, record.timestamp_ms)
            return "applied"
        if kind == "outcome" and not values:
            return "ignored"
        if name in self.forgotten_ms:
            if kind != "enroll" or "arms" in event:
                return "ignored"
            del self.forgotten_ms[name]
        if given := event.get("attributes"):
            self.attributes[name] = (
                given if kind == "enroll" and "arms" not in event else self.attributes[name] | given
            )
        verdicts = {key: self.judge(name, key, value, event.get("id")) for key, value in values.items()}
        if not self.arms:
            return "ignored"

        metric, arm = self.settings["metric"], arms.get(self.name)
        mine = [verdicts[key] for key in (metric, *self.settings.get("guardrails", ())) if key in verdicts]
        verdict = mine[0] if mine else None
        unasked = self.settings.get("enroll") == "outcome" and (
            kind == "enroll" or verdicts.get(metric) == "new"
        )
        if verdict == "bad" or arm not in (None, *self.arms) or not (verdict or arm or unasked):
            return "ignored"
        time_ms = min(milliseconds(event.get("time", record.timestamp_ms)), record.timestamp_ms)
        if self.is_off or self.off_ms < time_ms < self.on_ms:
            return "off"
        if name not in self.people and (unasked or (arm and verdict != "repeat")) and self.admits(name):
            self.enrol(name)
        if name not in self.people:
            return "outside"
        if verdict == "repeat":
            return "repeat"
        if metric not in values:
            return "applied"
        self.people[name].level_ms = max(self.people[name].level_ms, self.on_ms)
        return self.take_outcome(name, {"id": None, "arm": arm, "time_ms": time_ms, "value": values[metric]})

    def judge(self, name, metric, value, event_id):
        low, high = self.metrics[metric].get("range", (-math.inf, math.inf))
        if isinstance(value, str) or not low <= value <= high:
            return "bad"
        if event_id and (metric, event_id) in self.ids[name]:
            return "repeat"
        self.ids[name].add((metric, event_id))
        return "new"

    def admits(self, name):
        rules = self.settings.get("eligible", {}).items()
        eligible = all(self.attributes[name].get(key) in allowed for key, allowed in rules)
        return eligible and self.bucket_of(self.name, name) < self.settings.get("traffic", 1) * 10_000
