"""Random projects whose settings change while they run: against the reference, and against themselves."""

import copy
import json
from collections import Counter
from functools import cache

import numpy as np
import pytest

from stream_rita.core import draws
from tests.support.driver import Driver, without_serials
from tests.support.project_reference import OWN_FATES, Command, check_experiment
from tests.support.projects import Apply, random_project
from tests.support.published import histories_in


@cache
def bucket_of(experiment, individual):
    key = draws.key_of(json.dumps(["traffic", experiment], separators=(",", ":")))
    return int(draws.tickets(draws.keyed_seeds([key], [individual]), draws.BUCKET_DRAW, 10_000)[0])


def checked(driver, name, tables, log):
    return check_experiment(
        name, tables, log, driver.decisions, driver.summaries, driver.fates_of(name), bucket_of
    )


@pytest.mark.parametrize("shards", [1, 2, 4])
def test_projects_against_the_reference(shards):
    fates, reasons = Counter(), Counter()
    for seed in range(10 * shards, 10 * shards + 6):
        tables, log = random_project(seed, shards)
        driver = Driver(tables).play(log)
        for name in driver.shards[0].experiments:
            reference = checked(driver, name, tables, log)
            fates, reasons = fates + reference.fates, reasons + reference.reasons
    assert min(fates[fate] for fate in OWN_FATES) > 20
    assert set(reasons) == {"enrolled", "policy", "caliper", "unranked", "holdout"}


def test_the_reference_notices_an_outsider_who_was_let_in():
    tables, log = random_project(1)
    tables["experiments"]["e0"] |= {"eligible": {}, "traffic": 1}
    driver = Driver(tables).play(log)
    tables["experiments"]["e0"]["traffic"] = 0.2
    with pytest.raises(AssertionError):
        checked(driver, "e0", tables, log)


def only(name, tables):
    return tables | {"experiments": {key: each for key, each in tables["experiments"].items() if key == name}}


def test_an_experiment_decides_the_same_beside_99_others_as_alone():
    tables, log = random_project(0, experiments=99, records=500)
    together = Driver(tables).play(log)
    assert len(together.shards[0].experiments) == 100
    decided = Counter(each["experiment"] for each in together.decisions if each["reason"] == "policy")
    for name in [*dict(decided.most_common(4)), "late"]:
        own = [
            Apply(entry.timestamp_ms, only(name, entry.tables)) if isinstance(entry, Apply) else entry
            for entry in log
            if not isinstance(entry, Command) or entry.body.get("experiment", "*") in (name, "*")
        ]
        alone = Driver(only(name, tables)).play(own)
        assert alone.decisions
        assert histories_in(alone.decisions, name) == histories_in(together.decisions, name)


def outcome_of(driver):
    driver.checkpoint()
    names = list(driver.shards[0].experiments)
    stored = {key: value for store in driver.stores for key, value in without_serials(store).items()}
    published = {name: (histories_in(driver.decisions, name), driver.fates_of(name)) for name in names}
    return published, driver.summaries, stored


@pytest.mark.parametrize("seed", range(2))
def test_batches_restarts_and_snapshots_change_nothing(seed):
    tables, log = random_project(seed, shards=2, records=500)
    interrupted, rng = Driver(copy.deepcopy(tables)), np.random.default_rng(seed)
    for start in range(0, len(log), 50):
        interrupted.play(log[start : start + 50], batch=int(rng.integers(1, 8)))
        [interrupted.restart, interrupted.reload][rng.integers(2)]()
    assert outcome_of(interrupted) == outcome_of(Driver(tables).play(log))
