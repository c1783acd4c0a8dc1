"""The contract and RITA, one event at a time, sharing no code with the product.

    expected = check(settings, log, decisions, summaries=summaries, fates=fates)

`settings` is the `[experiment]` table as a dict, and `log` a list of `Event`, `Boundary` and `Change`
in the order they take effect. `decisions` and `summaries` are parsed JSON, with each individual's
decisions in order. Only the draws are read from `decisions`: the arm, and who is in the holdout.
"""

import json
import math
import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from statistics import fmean

DEFAULTS = {"goal": "maximize", "bounds": (0.05, 0.95), "caliper": None, "min_ranked": 2, "range": None}
FEWEST_IDS, MOST_IDS, ID_DAYS = 64, 10_000, 7
LARGEST_VALUE = 1e100
FUTURE_LIMIT_MS = 5 * 60_000
TOLERANCE = 1.01e-6  # Published numbers may be rounded to 6 decimals.
NUMBER = re.compile(r"-?\d+(\.\d+)?([eE][+-]?\d+)?")


@dataclass(frozen=True)
class Event:
    """A record on `.outcomes`. `key` is for whoever sends it; the reference ignores it."""

    value: bytes | None
    timestamp_ms: int
    key: bytes | None = None


@dataclass(frozen=True)
class Boundary:
    timestamp_ms: int
    period: int | None = None
    time_ms: int | None = None

    @property
    def value(self):
        """The record for `.control`."""
        time = None if self.time_ms is None else iso(self.time_ms)
        return json.dumps({"type": "boundary", "period": self.period, "time": time}).encode()


@dataclass(frozen=True)
class Change:
    """Settings that a worker recorded; only those that differ need be named."""

    timestamp_ms: int
    settings: dict


@dataclass
class Person:
    arm: str
    probability: float
    holdout: bool
    ranks: dict = field(default_factory=lambda: defaultdict(list))
    ids: dict = field(default_factory=dict)  # The day on which each came, oldest first.
    switched_ms: float = -math.inf
    level: float | None = None
    level_ms: float = -math.inf

    def remember(self, event_id, day):
        last_day = next(reversed(self.ids.values()), day)
        for old_id, old_day in list(self.ids.items()):
            expired = day != last_day and old_day < last_day - ID_DAYS and len(self.ids) > FEWEST_IDS
            if not expired and len(self.ids) < MOST_IDS:
                break
            del self.ids[old_id]
        self.ids[event_id] = day

    def mean_rank(self, arm):
        return sum(self.ranks[arm]) / len(self.ranks[arm]) if self.ranks[arm] else 0.5


def check(settings, log, decisions, summaries=None, fates=None):
    """Raise AssertionError at the first difference. Return the `Reference`, for further checks."""
    reference = Reference(settings, decisions)
    for entry in log:
        reference.take(entry)
    extra = [queue[0] for queue in reference.published.values() if queue]
    assert not extra, f"decisions without a cause: {extra[:3]}"
    if summaries is not None:
        assert len(summaries) == len(reference.summaries), (
            f"{len(summaries)} summaries for {len(reference.summaries)} closed periods"
        )
        for actual, expected in zip(summaries, reference.summaries, strict=True):
            compare(actual, expected, f"summary {expected['period']}")
    if fates is not None:
        assert +Counter(fates) == reference.fates, f"fates are {fates}, expected {dict(reference.fates)}"
    return reference


def compare(actual, expected, where):
    """Everything in `expected` is in `actual`. An absent field equals None."""
    if isinstance(expected, dict):
        assert isinstance(actual, dict), f"{where} is {actual!r}, expected {expected!r}"
        for name, value in expected.items():
            compare(actual.get(name), value, f"{where}.{name}")
    elif isinstance(expected, float) and actual is not None:
        close = math.isclose(actual, expected, rel_tol=1e-12, abs_tol=TOLERANCE)
        assert close, f"{where} is {actual!r}, expected {expected!r}"
    else:
        assert actual == expected, f"{where} is {actual!r}, expected {expected!r}"


class Reference:
    def __init__(self, settings, decisions):
        self.settings = DEFAULTS | dict(settings)
        self.next_settings = self.settings
        self.arms = list(self.settings["arms"])
        self.published = defaultdict(deque)
        for decision in decisions:
            self.published[decision["individual"]].append(decision)
        self.period = 1
        self.boundary_ms = -math.inf
        self.people = {}
        self.forgotten_ms = {}
        self.credited = defaultdict(list)
        self.uncredited = Counter()
        self.fates = Counter()
        self.reasons = Counter()
        self.summaries = []

    def take(self, entry):
        if isinstance(entry, Event):
            self.fates[self.take_event(entry)] += 1
        elif isinstance(entry, Change):
            self.next_settings = self.next_settings | entry.settings
        elif self.closes(entry):
            self.boundary_ms = entry.timestamp_ms if entry.time_ms is None else entry.time_ms
            self.settings = self.next_settings
            self.close()

    def closes(self, boundary):
        on_time = boundary.time_ms is None or (
            self.boundary_ms < boundary.time_ms <= boundary.timestamp_ms + FUTURE_LIMIT_MS
        )
        return on_time and boundary.period in (None, self.period)

    def take_event(self, record):
        """Apply one record and return its fate."""
        try:
            event = parse(record, self.settings)
        except (ValueError, OverflowError, RecursionError):
            return "rejected"
        name = event["individual"]
        if event["type"] == "forget":
            self.people.pop(name, None)
            self.credited.pop(name, None)
            self.forgotten_ms[name] = max(record.timestamp_ms, self.forgotten_ms.get(name, 0))
            return "applied"
        if name in self.forgotten_ms:
            if event["type"] != "enroll" or record.timestamp_ms < self.forgotten_ms[name]:
                return "forgotten"
            del self.forgotten_ms[name]
        if name not in self.people:
            self.enrol(name)
        return "applied" if event["type"] == "enroll" else self.take_outcome(name, event)

    def take_outcome(self, name, event):
        person = self.people[name]
        if event["id"]:
            if event["id"] in person.ids:
                return "repeat"
            person.remember(event["id"], event["day"])

        if event["arm"] is not None:
            fate = "applied" if event["arm"] == person.arm else "wrong_arm"
        else:
            fate = "late" if event["time_ms"] < person.switched_ms else "applied"

        amount = event["value"]
        if self.settings["measure"] == "level":
            amount = None
            if event["time_ms"] >= person.level_ms:
                if person.level is not None:
                    amount = event["value"] - person.level
                person.level, person.level_ms = event["value"], event["time_ms"]

        if fate != "applied":
            self.uncredited[fate] += 1
        elif amount is not None:
            self.credited[name].append(amount)
        return fate

    def enrol(self, name):
        drawn = self.next_decision(name)
        holdout = bool(self.settings.get("holdout")) and drawn["reason"] == "holdout"
        self.people[name] = Person(drawn["arm"], 0.5, holdout)
        reason = "holdout" if holdout else "enrolled"
        self.expect(drawn, self.period, dict.fromkeys(self.arms, 0.5), reason, previous=None)

    def close(self):
        responses = {name: self.response(amounts) for name, amounts in self.credited.items()}
        pooled = {name: x for name, x in responses.items() if not self.people[name].holdout}
        ranks = self.rank(pooled)
        arms = {arm: self.summarise_arm(arm, pooled) for arm in self.arms}
        switched = 0
        for name, response in responses.items():
            person = self.people[name]
            previous = {
                "period": self.period,
                "arm": person.arm,
                "probability": person.probability,
                "response": response,
                "rank": ranks.get(name),
                "outcomes": len(self.credited[name]),
            }
            drawn = self.next_decision(name)
            if name in ranks:
                chances, reason = self.learn(person, ranks[name])
            elif person.holdout:
                chances, reason = dict.fromkeys(self.arms, 0.5), "holdout"
                assert drawn["arm"] == person.arm, f"{name!r} left their holdout arm"
            else:
                chances, reason = {arm: float(arm == person.arm) for arm in self.arms}, "unranked"
            self.expect(drawn, self.period + 1, chances, reason, previous)
            if drawn["arm"] != person.arm:
                switched += 1
                person.switched_ms = self.boundary_ms
            person.arm, person.probability = drawn["arm"], chances[drawn["arm"]]
        self.summaries.append(
            {
                "period": self.period,
                "enrolled": len(self.people),
                "ranked": len(ranks),
                "switched": switched,
                "arms": arms,
                "uncredited": {fate: self.uncredited[fate] for fate in ("wrong_arm", "late")},
            }
        )
        self.credited.clear()
        self.uncredited.clear()
        self.period += 1

    def summarise_arm(self, arm, pooled):
        responses = [x for name, x in pooled.items() if self.people[name].arm == arm]
        return {"count": len(responses), "mean_response": fmean(responses) if responses else None}

    def response(self, amounts):
        total = 0.0
        for amount in amounts:  # In log order, and without the compensation that sum() applies.
            total += amount
        return round(total / len(amounts) if self.settings["measure"] == "mean" else total, 9)

    def rank(self, responses):
        """Average ranks as shares of those ranked, or nothing when they are too few."""
        if len(responses) < self.settings["min_ranked"]:
            return {}
        sign = 1 if self.settings["goal"] == "maximize" else -1
        ordered = sorted(sign * response for response in responses.values())
        return {
            name: (bisect_left(ordered, sign * x) + 1 + bisect_right(ordered, sign * x)) / 2 / len(ordered)
            for name, x in responses.items()
        }

    def learn(self, person, r):
        """Take in one rank, and return each arm's chance with the reason for it."""
        a, b = self.arms
        low, high = self.settings["bounds"]
        person.ranks[person.arm].append(r)
        repeats = len(person.ranks[person.arm]) - 1
        if person.arm == a:
            other, p = b, r * power(r / person.mean_rank(b), repeats)
        else:
            other, p = a, (1 - r) * power(person.mean_rank(a) / r, repeats)
        p, reason = round(min(max(p, low), high), 6), "policy"

        caliper = self.settings["caliper"]
        lead = round(person.mean_rank(other) - person.mean_rank(person.arm), 9)
        if caliper is not None and lead <= caliper:
            held = round(high if person.arm == a else low, 6)
            p, reason = held, "policy" if held == p else "caliper"
        return {a: float(p), b: 1.0 - p}, reason

    def next_decision(self, name):
        assert self.published[name], f"{name!r} lacks a decision, due in period {self.period}"
        return self.published[name].popleft()

    def expect(self, drawn, period, chances, reason, previous):
        where = f"decision of {drawn['individual']!r} for period {period}"
        assert chances.get(drawn["arm"], 0) > 0, f"{where}: arm {drawn['arm']!r} had no chance"
        expected = {
            "period": period,
            "previous": previous,
            "probabilities": chances,
            "probability": chances[drawn["arm"]],
            "reason": reason,
            "switched": previous is not None and drawn["arm"] != previous["arm"],
        }
        compare(drawn, expected, where)
        self.reasons[reason] += 1


def power(base, exponent):
    try:
        return base**exponent
    except OverflowError:
        return 1e300


def parse(record, settings):
    """The record's fields in one spelling each, or ValueError."""
    raw = json.loads((record.value or b"").decode(), parse_constant=lambda _: require(False))
    require(isinstance(raw, dict))
    kind = "outcome" if raw.get("type") is None else raw["type"]
    require(kind in ("outcome", "enroll", "forget"))
    event = {"type": kind, "individual": text(raw.get("individual"))}
    require(event["individual"])
    if kind != "outcome":
        return event

    value = raw.get("value")
    require(isinstance(value, int | float) or (isinstance(value, str) and NUMBER.fullmatch(value)))
    low, high = settings["range"] or (-math.inf, math.inf)
    require(low <= float(value) <= high and abs(float(value)) <= LARGEST_VALUE)
    require(raw.get("arm") is None or raw["arm"] in settings["arms"])
    stated_ms = math.inf if raw.get("time") is None else milliseconds(raw["time"])
    return event | {
        "value": float(value),
        "arm": raw.get("arm"),
        "id": None if raw.get("id") is None else text(raw["id"]),
        "day": record.timestamp_ms // 86_400_000,
        "time_ms": min(stated_ms, record.timestamp_ms),
    }


def require(condition):
    if not condition:
        raise ValueError


def text(value):
    require(type(value) in (str, int))
    return str(value)


EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def milliseconds(time):
    if isinstance(time, str):
        moment = datetime.fromisoformat(time)
        require(moment.tzinfo)
        return (moment - EPOCH) // timedelta(milliseconds=1)
    require(type(time) in (int, float))
    return round(time * 1000 if time < 1e11 else time)


def iso(time_ms):
    return (EPOCH + timedelta(milliseconds=time_ms)).isoformat()
