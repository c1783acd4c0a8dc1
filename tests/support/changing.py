"""A project whose experiments and settings change as it runs."""

import random
from copy import deepcopy

FIRST = {
    "project": {"name": "app"},
    "metrics": {"correct": {"measure": "mean"}, "lessons": {"measure": "sum"}},
    "experiments": {
        "hints": {
            "arms": ["A", "B", "C"],
            "metric": "correct",
            "guardrails": ["lessons"],
            "holdout": 0.3,
            "policy": "pooled",
        },
        "length": {"arms": ["long", "short"], "metric": "lessons", "traffic": 0.5, "layer": "lesson"},
    },
}


def first_tables(name="app", shards=1):
    return deepcopy(FIRST) | {"project": {"name": name, "shards": shards}}


def play(tables, send, command, apply, periods):
    """Plays these periods of the script, which has eight, and changes `tables` as it applies them."""
    hints, experiments = tables["experiments"]["hints"], tables["experiments"]
    for period in periods:
        rng = random.Random(period)
        names = [f"u{number}" for number in rng.sample(range(40 + 10 * period), 40)]
        send(
            [
                {
                    "type": "enroll",
                    "individual": name,
                    "attributes": {"period": period},
                    "arms": {"hints": "A"},
                }
                for name in names[:30]
            ]
        )
        send(
            [
                {"type": "enroll", "individual": name, "arms": {"length": "long", "colour": "red"}}
                for name in names
            ]
        )
        send(
            [
                {"individual": n, "values": {"correct": rng.randrange(5), "lessons": rng.randrange(3)}}
                for n in names
            ]
        )
        command("forget", individual=names[0])
        command("override", individual=names[1], arm="B", experiment="hints")
        command("override", individual=f"outsider{period}", arm="B", experiment="hints")
        match period:
            case 2:
                hints["arms"] = ["A", "B", "C", "D"]
                experiments["colour"] = {
                    "arms": ["red", "blue"],
                    "metric": "correct",
                    "traffic": 0.4,
                    "layer": "lesson",
                }
            case 3:
                command("off", experiment="hints")
                command("end", arm="short", experiment="length")
            case 4:
                command("on", experiment="hints")
                hints["arms"] = ["A", "B", "D"]
            case 5:
                del experiments["length"]
            case 7:
                experiments["colour"]["traffic"] = 0.9
        apply(tables)
        command("boundary", experiment="*")


def drive(driver, tables, periods):
    play(tables, lambda events: driver.send(*events), driver.command, driver.apply, periods)
