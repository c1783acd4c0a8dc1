"""A worker publishes each experiment's verdict and guardrails, and switches off one that does harm."""

from random import Random
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from stream_rita.core import draws
from stream_rita.core.errors import RitaError
from stream_rita.core.estimates.sums import HistorySums
from stream_rita.core.formats.history import unpack_block
from stream_rita.core.formats.packing import pack
from stream_rita.worker.checking import check, off_for
from stream_rita.worker.guard import closed_in
from tests.simulated.log import Broker, MemoryLog
from tests.support.driver import Driver, settings_of
from tests.support.live import changed_program

METRICS = {"correct": {"measure": "mean"}, "crashes": {"measure": "sum", "goal": "minimize"}}
DESIGN = {"arms": ["A", "B"], "metric": "correct", "holdout": 0.5, "guardrails": ["crashes"], "salt": "s"}
HARM = "the total per individual in crashes is higher under the policy than on A and B"


def tables_with(**design):
    return {"project": {"name": "app"}, "metrics": METRICS, "experiments": {"app": DESIGN | design}}


def events(cohort, experiments=("app",), seed=0):
    """400 people enter, and the app crashes for those outside the holdout."""
    names, random = [f"{cohort}{n}" for n in range(400)], np.random.default_rng(seed)
    holdout = draws.held_out(draws.seeds_of(DESIGN["salt"], names), DESIGN["holdout"])
    for name, held_out in zip(names, holdout, strict=True):
        yield {"type": "enroll", "individual": name, "arms": dict.fromkeys(experiments, "A")}
        yield {"individual": name, "values": {"correct": random.random(), "crashes": int(not held_out)}}


def off_after_close(driver, meanwhile=lambda: None):
    driver.close()
    (due,) = closed_in(driver.shards[0].state)
    sums = HistorySums(due.lifecycle, driver.shards[0].timeline.metrics, due.period)
    for block in driver.history:
        sums.add(block)
    meanwhile()
    return off_for(driver.part.lifecycle, due, sums, sums.assess(due.period))


@pytest.fixture
def harmed():
    driver = Driver(tables_with(on_harm="off"))
    driver.send(*events("early"))
    return driver


def test_after_an_operators_on_only_later_entrants_can_switch_it_off_again(harmed):
    off = off_after_close(harmed)
    assert off.why == f"on_harm: by period 1, {HARM}"
    harmed.command(off.encode())
    assert off_after_close(harmed) is None
    harmed.command("on")
    assert off_after_close(harmed) is None
    for number in range(60):  # The log forgets the switches.
        harmed.apply(tables_with(on_harm="off", traffic=1 - number / 10_000))
    assert off_after_close(harmed) is None
    harmed.send(*events("late"))
    assert (
        off_after_close(harmed).why == f"on_harm: by period 5, among those who joined after period 4, {HARM}"
    )


def test_an_operators_own_off_and_on_leave_it_guarded(harmed):
    harmed.command("off", why="A deploy")
    harmed.command("on")
    harmed.send(*events("early"))
    assert off_after_close(harmed).why.endswith(HARM)


def test_what_was_done_during_the_check_is_respected(harmed):
    assert off_after_close(harmed, lambda: harmed.apply(tables_with())) is None
    assert off_after_close(harmed) is None
    harmed.apply(tables_with(on_harm="off"))
    assert off_after_close(harmed, lambda: harmed.command("end", arm="B")) is None


@pytest.mark.parametrize(
    ("design", "remedy"),
    [
        ({"on_harm": "off", "holdout": 0}, "holdout = 0.1"),
        ({"judge": "crashes", "holdout": 0}, "holdout = 0.1"),
        ({"judge": "correct"}, "name another, or leave it out"),
        ({"judge": "exam"}, r"declare it as \[metrics.exam\]"),
    ],
)
def test_settings_that_could_guard_nothing_are_refused(design, remedy):
    with pytest.raises((ValueError, RitaError), match=remedy):
        settings_of(tables_with(**design))


def test_a_lone_worker_publishes_the_figures_and_switches_off_once(live, tmp_path):
    experiments = {"guarded": DESIGN | {"on_harm": "off"}, "watched": DESIGN}
    project = live(tables={"metrics": METRICS, "experiments": experiments}, shards=2)
    # As in the worker's image, the libraries of the report are missing.
    for name in ("duckdb", "scipy", "statsmodels"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    hidden = f"import sys; sys.path.insert(0, {str(tmp_path)!r})"
    worker = project.worker(program=changed_program(hidden)).ready()

    def close(period):
        project.boundary(experiment="*")
        project.wait_until(lambda: worker.metric("rita_verdict_period") == [period] * 2)
        return {each.name: each for each in project.connection.timeline().live}

    project.send(events("u", experiments))
    found = close(1)
    assert (found["guarded"].log[-1].new, found["watched"].is_off) == (f"on_harm: by period 1, {HARM}", False)
    project.wait_until(lambda: worker.metric("rita_off", experiment="guarded") == [1])
    assert worker.metric("rita_guardrail_state", guardrail="crashes") == [-1, -1]
    assert worker.metric("rita_guardrail_state", guardrail="participation") == [1, 1]
    assert (worker.metric("rita_verdict"), worker.metric("rita_verdict_wait_seconds")) == ([0, 0], [])

    project.command("on", experiment="guarded")
    project.send(events("u", ["watched"], seed=1))
    assert not close(2)["guarded"].is_off
    lift = project.json("report", "--experiment", "watched")["holdout"]["versus"][1]["lift"]
    for name, key in (("lift", "estimate"), ("lift_low", "low"), ("lift_high", "high")):
        assert worker.metric(f"rita_{name}", experiment="watched", arm="B") == [pytest.approx(lift[key])]


def test_a_check_reads_only_the_new_periods_and_finds_what_a_first_check_would(tmp_path, monkeypatch):
    monkeypatch.setattr("stream_rita.worker.checking._MOST_HELD_BYTES", 5000)
    tables = tables_with() | {"project": {"name": "app", "shards": 2}}
    tables["experiments"]["slow"] = DESIGN
    driver, earlier, reads = Driver(tables), {}, []
    log = MemoryLog(broker := Broker(Random(0), partitions=1, shards=1))
    monkeypatch.setattr("stream_rita.backends.history.unpack_block", unpacking := Mock(wraps=unpack_block))

    def checked(earlier, folder):
        state, folder = driver.shards[0].state, tmp_path / folder
        due = {each.lifecycle.name: each for each in closed_in(state)}
        folder.mkdir(exist_ok=True)
        unpacking.reset_mock()
        found = check(SimpleNamespace(log=log), due, earlier, state.timeline.metrics, folder)
        return {each.due.lifecycle.name: each for each in found}

    for period in range(1, 9):
        if period == 6:
            tables["experiments"]["app"] = DESIGN | {"guardrails": []}
            driver.apply(tables)
        driver.send(*events("u", ("app", "slow"), seed=period))
        driver.command("forget", individual=f"u{period}")
        driver.command("boundary", experiment="*" if period % 2 else "app")
        for block in driver.history[broker.appended :]:
            broker.append("history", 0, pack(block))
        earlier = checked(earlier, "kept")
        reads.append(unpacking.call_count / len(driver.history))
        afresh = checked({}, "afresh")
        assert [each.samples for each in earlier.values()] == [each.samples for each in afresh.values()]
        assert any(name == "lift" for name, _, _ in earlier["slow"].samples)
    assert reads[0] == reads[5] == 1 and reads[7] < 0.4
