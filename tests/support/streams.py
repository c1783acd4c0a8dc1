"""Seeded inputs, as logs that `reference.check` reads and any test can send.

A log is a list of `Event` and `Boundary`. To send one through Kafka, produce each entry's `value`
(events with their `key`), and give the reference the timestamps that the broker assigned.
"""

import csv
import json
import random
from itertools import groupby

from tests.support.reference import Boundary, Event, iso

START_MS = 1_700_000_000_000
HOUR_MS = 3_600_000
DAY_MS = 24 * HOUR_MS

BAD_RECORDS = [
    None,
    b"",
    b"null",
    b"[]",
    b"not json",
    b'{"individual": "u1", "value": 1',
    b'{"individual": "\xff", "value": 1}',
    b'{"individual": "u1", "value": NaN}',
    b'{"individual": "u1", "value": "inf"}',
    b'{"individual": "u1", "value": 1e308}',
    b'{"individual": "u1", "value": -1e308}',
    b'{"individual": "u1", "value": "good"}',
    b'{"individual": "u1", "value": null}',
    b'{"individual": "u1"}',
    b'{"value": 1}',
    b'{"individual": "", "value": 1}',
    b'{"individual": 1.5, "value": 1}',
    b'{"individual": true, "value": 1}',
    b'{"individual": "stranger", "value": 1, "arm": "no such arm"}',
    b'{"individual": "u1", "value": 1, "time": "yesterday"}',
    b'{"individual": "u1", "value": 1, "time": "2023-11-14T10:00:00"}',
    b'{"type": "boundary", "individual": "u1", "value": 1}',
]


def random_settings(seed, **fixed):
    """An `[experiment]` table. Any three consecutive seeds cover the three measures."""
    rng = random.Random(f"settings {seed}")
    chosen = {
        "name": "random",
        "arms": ["A", "B"],
        "measure": ["level", "mean", "sum"][seed % 3],
        "goal": rng.choice(["maximize", "minimize"]),
        "bounds": rng.choice([[0.05, 0.95], [0.05, 0.95], [0.1, 0.7], [0.0, 1.0]]),
        "caliper": rng.choice([None, None, 0.0, 0.05]),
        "min_ranked": rng.choice([2, 2, 8]),
        "range": rng.choice([None, [-1.5, 2.5]]),
        "holdout": rng.choice([0.0, 0.2]),
    }
    return {key: value for key, value in (chosen | fixed).items() if value is not None}


def random_log(seed, *, individuals=30, periods=10, events_per_period=120, arms=("A", "B"), forget=True):
    """Every spelling of an outcome, with ties, absence, repeats, stale times and bad records.

    Periods are an hour long, lie in the past, and end in a dated boundary. Some boundaries repeat.
    """
    rng = random.Random(f"log {seed}")
    names = [str(number) if number % 4 == 0 else f"u{number}" for number in range(individuals)]
    log = []
    for period in range(1, periods + 1):
        end_ms = START_MS + period * HOUR_MS
        present = rng.sample(names, min(individuals, rng.choice([0, 1, 5, *[individuals * 3 // 4 + 1] * 5])))
        count = min(events_per_period, 8 * len(present))
        for timestamp_ms in sorted(end_ms - 1000 * rng.randrange(3600) for _ in range(count)):
            name = rng.choice(present)
            log.append(
                Event(random_record(rng, name, timestamp_ms, arms, forget), timestamp_ms, name.encode())
            )
        log.append(Boundary(end_ms, rng.choice([None, period]), end_ms))
        if rng.random() < 0.2:
            log.append(rng.choice([Boundary(end_ms, period=period), Boundary(end_ms, time_ms=end_ms)]))
        if period == 1:  # Whatever the draws, each bad record is seen once. They need no key.
            log.extend(Event(record, end_ms + 1) for record in BAD_RECORDS)
    return log


def random_record(rng, name, timestamp_ms, arms, forget):
    record = {"individual": int(name) if name.isdigit() and rng.random() < 0.5 else name}
    kind = rng.random()
    if kind < 0.05:
        record |= {"type": "enroll", "attributes": rng.choice([None, {"grade": "4"}])}
    elif kind < 0.06 and forget:
        record["type"] = "forget"
    elif kind < 0.08:
        record["value"] = rng.choice([None, "", [1], 1e200])
    else:
        record["value"] = rng.choice([0, 1, True, False, "0.5", 0.1, 0.2, 0.3, round(rng.gauss(0.5, 1), 4)])
        time_ms = timestamp_ms + 1000 * rng.choice([0, -1, -rng.randrange(7200), 10**8])
        optional = {
            "type": "outcome",
            "arm": rng.choice(arms),
            "id": rng.choice([f"e-{rng.randrange(12)}", rng.randrange(200), ""]),
            "time": rng.choice([iso(time_ms), time_ms, time_ms // 1000]),
            "unknown": {"nested": [1]},
        }
        record |= {
            key: rng.choice([value] * 5 + [None]) for key, value in optional.items() if rng.random() < 0.4
        }
    return json.dumps(record).encode()


def real_log(path, *, time, period_ms, delimiter=","):
    """A public log of `user_id` and `correct`, in time order, with a dated boundary after each period."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = [
            (round(float(row[time]) * 1000), row["user_id"], float(row["correct"]))
            for row in csv.DictReader(file, delimiter=delimiter)
        ]
    rows.sort(key=lambda row: row[0])
    by_period = {index: list(group) for index, group in groupby(rows, lambda row: row[0] // period_ms)}
    origin_ms = START_MS - (max(by_period) + 1) * period_ms
    log = []
    for index in range(min(by_period), max(by_period) + 1):
        for offset_ms, name, value in by_period.get(index, []):
            record = {"individual": name, "value": value, "time": origin_ms + offset_ms}
            log.append(Event(json.dumps(record).encode(), origin_ms + offset_ms, name.encode()))
        end_ms = origin_ms + (index + 1) * period_ms
        log.append(Boundary(end_ms - 1, time_ms=end_ms))
    return log


def algebra_by_day(folder):
    return real_log(folder / "kddcup_algebra05.csv", time="timestamp", period_ms=DAY_MS, delimiter="\t")


def quizzes_by_week(folder):
    return real_log(folder / "forget_se.csv", time="log_id", period_ms=7 * DAY_MS)
