"""Every command and every change of settings in random order, with restarts in between."""

import copy
import random
from collections import Counter

import pytest

from tests.support.driver import Driver, settings_of, without_serials

CONTEXTS = [None, [], ["course"], ["age", "course"]]
PEOPLE = [f"u{number}" for number in range(16)]
METRICS = {"score": {"measure": "level"}, "correct": {"measure": "mean"}}
SPARE = {"rating": {"measure": "level"}, "errors": {"measure": "sum"}}
COMMANDS = ["boundary"] * 5 + ["override"] * 4 + ["off", "on", "on", "on", "pause", "resume", "forget", "end"]


class Script:
    """Holds a project's file, and invents the next thing to do to the project."""

    def __init__(self, seed):
        self.rng, self.names = random.Random(seed), (f"n{number}" for number in range(10**6))
        experiments = {next(self.names): self.design() for _ in range(2)}
        self.tables = {
            "project": {"name": "app", "shards": 1 + seed % 2},
            "metrics": METRICS,
            "experiments": experiments,
        }

    def design(self):
        choose = self.rng.choice
        return {
            "arms": choose([["A", "B"], ["A", "B", "C"]]),
            "policy": "pooled",
            "context": choose(CONTEXTS),
            "metric": choose(list(METRICS)),
            "holdout": 0.3,
            "enroll": choose(["exposure", "outcome"]),
        }

    def changed(self):
        rng, tables = self.rng, copy.deepcopy(self.tables)
        designs = tables["experiments"]
        design = designs[name := rng.choice(list(designs))]
        arms = design["arms"]
        match rng.randrange(9):
            case 0 | 1:
                arms.insert(rng.randint(0, len(arms)), next(self.names))
                design["policy"] = "pooled"
            case 2 | 3 if len(arms) > 2:
                arms.remove(rng.choice([arm for arm in arms if arm != design.get("default")]))
            case 4:
                design["policy"] = rng.choice(["rita", "pooled"]) if len(arms) == 2 else "pooled"
                design["context"] = rng.choice(CONTEXTS) if design["policy"] == "pooled" else None
                design["caliper"] = rng.choice([None, 0.1])
            case 5:
                design["guardrails"] = rng.sample(list(SPARE), rng.randrange(3))
            case 6:
                design["traffic"] = rng.choice([0, 0.5, 1])
                design["eligible"] = rng.choice([{}, {"course": "fr"}])
            case 7:
                designs[next(self.names)] = self.design()
                del designs[name]
            case _:
                design["default"] = rng.choice(arms)
        used = {metric for each in designs.values() for metric in each.get("guardrails", ())}
        return tables | {"metrics": METRICS | {metric: SPARE[metric] for metric in sorted(used)}}

    def event(self):
        rng, designs = self.rng, self.tables["experiments"]
        event = {"individual": rng.choice(PEOPLE), "attributes": {"course": rng.choice(["fr", "es"])}}
        event["arms"] = {
            name: rng.choice(each["arms"]) for name, each in designs.items() if rng.random() < 0.2
        }
        if rng.random() < 0.1:
            return event | {"type": "enroll"}
        return event | {"values": {metric: rng.random() for metric in METRICS | SPARE if rng.random() < 0.8}}

    def command(self):
        rng = self.rng
        kind, (name, design) = rng.choice(COMMANDS), rng.choice(list(self.tables["experiments"].items()))
        arm = rng.choice([rng.choice(design["arms"]), "best" if kind == "end" else None])
        fields = {"individual": rng.choice(PEOPLE[:5]), "arm": arm, "discard": rng.random() < 0.1}
        return kind, fields | {"experiment": name}

    def step(self, drivers):
        roll = self.rng.random()
        if roll < 0.3:
            events = [self.event() for _ in range(self.rng.randrange(1, 30))]
            for driver in drivers:
                driver.send(*events)
        elif roll < 0.55:
            tables, rejected = self.changed(), len(drivers[0].rejected)
            for driver in drivers:
                driver.apply(tables)
            self.tables = tables if len(drivers[0].rejected) == rejected else self.tables
        else:
            kind, fields = self.command()
            for driver in drivers:
                driver.command(kind, **fields)


def latest_decisions(driver):
    return {(each["experiment"], each["individual"]): each for each in driver.decisions}


def check_lookups_and_counts(driver):
    latest = latest_decisions(driver)
    for shard in driver.shards:
        for name, part in shard.experiments.items():
            on_arm = Counter(part.members["arm"][part.entered].tolist())
            assert part.state.on_arm == [on_arm[arm] for arm in range(len(part.lifecycle.offers))]
            assert set(on_arm) <= set(part.lifecycle.offered)
            assert part.state.outsiders == len(part.members) - len(part.entered)
            for individual in part.members.individuals(part.members.everyone)[:4]:
                arm, decision = driver.look_up(individual)[name], latest[name, individual]
                assert (arm, arm.reason) == (decision["arm"], decision["reason"])
                assert sum(decision["probabilities"].values()) == pytest.approx(1)
                if not part.lifecycle.is_off:
                    assert (arm.period, arm.probability) == (decision["period"], decision["probability"])


def stored(driver):
    driver.checkpoint()
    return {key: value for store in driver.stores for key, value in without_serials(store).items()}


@pytest.mark.parametrize("seed", range(8, 12))
def test_lookups_follow_the_decisions_and_restarts_change_neither(seed):
    script = Script(seed)
    steady = Driver(script.tables)
    restarted = Driver(script.tables)
    for step in range(80):
        script.step([steady, restarted])
        script.rng.choice([restarted.restart, restarted.reload])()
        assert latest_decisions(restarted) == latest_decisions(steady)
        if step % 4 == 0:
            check_lookups_and_counts(restarted)
        steady.shards[0].timeline.planned(settings_of(script.tables))  # What was accepted is never refused.
    assert restarted.summaries == steady.summaries
    assert stored(restarted) == stored(steady)
