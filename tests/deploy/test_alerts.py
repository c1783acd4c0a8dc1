"""Each alert fires when it should and only then, by promtool. Period figures come from the real core."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import yaml

from stream_rita.config import Config
from stream_rita.relay import metrics as relay
from stream_rita.study.simulation import Simulator, experiment_for
from stream_rita.study.worlds import PAPER_WORLDS, Effect, Realisation
from stream_rita.worker.guard import Guard
from stream_rita.worker.metrics import HELP, PREFIX, WorkerCollector
from stream_rita.worker.runner import Gauges
from stream_rita.worker.waits import Waits
from tests.deploy.tools import ALERTS, ROOT, RULES, promtool
from tests.support.driver import Driver

METRICS = {name.removesuffix("_total") for name in HELP | relay.HELP}
HOUR_S, DAY_S = 3600, 86_400
NO_DIFFERENCE = PAPER_WORLDS[1].but(arms={"A": Effect(mean=0.7), "B": Effect(mean=0.7)})


def series(name, values, on="w1", experiment="hints", project=None, **labels):
    """`values` are in promtool's notation, one a minute: `5+2x3` is 5 7 9 11, and `_x3` is three gaps."""
    labels |= {"project": project or experiment, "experiment": experiment, "instance": on}
    pairs = ", ".join(f'{key}="{value}"' for key, value in labels.items())
    assert name.removesuffix("_total") in METRICS
    return {"series": f"{PREFIX}{name}{{{pairs}}}", "values": values}


def events(on="w1", shard=0, of=None, **values):
    """`of` names an experiment of the project `app`."""
    named = {"experiment": of, "project": "app"} if of else {}
    return [
        series("events_total", each, on, shard=shard, fate=fate, **named) for fate, each in values.items()
    ]


def records(total, rejected, on="w1", shard=0):
    return [
        series("records_total", total, on, shard=shard),
        series("rejected_total", rejected, on, shard=shard),
    ]


def in_app(experiment, name, values, **labels):
    return series(name, values, experiment=experiment, project="app", **labels)


def shards(on, values, count=2, **labels):
    return [series("shard_info", values, on, shard=shard, **labels) for shard in range(count)]


def scraped(config, state):
    """What the owner of shard 0 exports, as each sample's value by its name and labels."""
    waits = Waits(None, float)
    runner = SimpleNamespace(number=0, waits=waits, gauges=Gauges(state, None))
    worker = SimpleNamespace(
        config=config, restarts=0, retention_s=None, waits=waits, runners=[runner], guard=Guard(config)
    )
    return {
        (sample.name.removeprefix(PREFIX), *sample.labels.items()): sample.value
        for family in WorkerCollector(worker).collect()
        for sample in family.samples
    }


def as_series(scrapes):
    """A scrape a minute, and then the last one stands for an hour."""
    scrapes = [*scrapes, *scrapes[-1:] * 60]
    return [
        series(
            key[0], " ".join(f"{each[key]:f}" if key in each else "_" for each in scrapes), **dict(key[1:])
        )
        for key in scrapes[-1]
    ]


def exported(world, silenced=0.0, **settings):
    """What a worker exports after this world. In its last period, a share of the first arm sends nothing."""
    experiment, realisation = experiment_for(world, name="hints", **settings), Realisation(world, seed=0)
    simulator, config, scrapes = Simulator(experiment), Config(experiment=experiment), []
    simulator.enroll(realisation.names)
    for period in realisation.periods():
        arms = simulator.arms(period.present)
        silent = (arms == 0) & (np.random.default_rng(0).random(len(arms)) < silenced)
        heard = ~silent if period.number == world.periods else slice(None)
        simulator.send(period.present[heard], period.under(arms)[heard])
        summary = simulator.close().summary
        scrapes.append(scraped(config, simulator.shard.state))
    return summary, as_series(scrapes)


def check(tmp_path, alert, inputs, minute, firing, every="1m"):
    """`firing` are the alerts at that minute, by their labels. None means that none fired before either."""
    alerts = f'ALERTS{{alertname="{alert}", alertstate="firing"}}'
    shown = alerts if firing else f"max_over_time({alerts}[{minute}m])"
    expected = [{"labels": labels, "value": 1} for labels in firing]
    query = {"expr": f"count by (namespace, experiment, shard) ({shown})", "exp_samples": expected}
    test = {
        "interval": every,
        "input_series": inputs,
        "promql_expr_test": [query | {"eval_time": f"{minute}m"}],
    }
    path = tmp_path / "test.yml"
    path.write_text(
        yaml.safe_dump({"rule_files": [str(ALERTS)], "evaluation_interval": every, "tests": [test]})
    )
    promtool("test", "rules", path)


HINTS, SHARD_0, SHARD_1 = (f'{{experiment="hints"{more}}}' for more in ("", ', shard="0"', ', shard="1"'))
LENGTH, APP = '{experiment="length"}', '{experiment="app"}'
BOTH_LIVE = [series("shard_live", "1x30", shard=0), series("shard_live", "1x30", shard=1)]
OTHER = [*shards("o", "1x30", 1, experiment="b"), series("shard_live", "1x30", "o", "b", shard=0)]
TWO_DAYS = series("retention_seconds", f"{2 * DAY_S}x60")
ONE_HOUR = series("retention_seconds", f"{HOUR_S}x60")
STUCK_POINT = series("recovery_point_timestamp_seconds", "0x60", shard=0)
DIES = [
    series("shards", "1x5 stale"),
    series("retention_seconds", f"{HOUR_S}x5 stale"),
    series("recovery_point_timestamp_seconds", "0+60x5 stale", shard=0),
]

STOPPED_WITH_30_DAYS = [  # A value an hour.
    series("retention_seconds", f"{30 * DAY_S}x1 stale"),
    series("recovery_point_timestamp_seconds", "0+3600x1 stale", shard=0),
]

APP_STOPPED = [
    in_app("app", "retention_seconds", f"{30 * DAY_S}x1 stale"),
    in_app("app", "recovery_point_timestamp_seconds", "0+3600x1 stale", shard=0),
    in_app("hints", "ended", "0 stale"),  # From an earlier owner.
    in_app("hints", "ended", "_ 1 stale", on="w2"),
]

# For each alert and situation: the series, the minute to look at, what fires, and any other interval.
CASES = {
    "RitaGuardrailHarmed": {
        "harm": (
            [series("guardrail_state", "1x2 -1", guardrail="lessons"), series("ended", "0x3")],
            3,
            [HINTS],
        ),
        "too few, and then none": ([series("guardrail_state", "0x2 1x2", guardrail="lessons")], 5, []),
        "after the end": (
            [series("guardrail_state", "-1x3", guardrail="lessons"), series("ended", "1x3")],
            3,
            [],
        ),
    },
    "RitaPolicyDidWorse": {
        "worse": ([series("verdict", "0x2 -1"), series("ended", "0x3")], 3, [HINTS]),
        "unsaid, and then helped": ([series("verdict", "0x2 1x2")], 5, []),
        "after the end": ([series("verdict", "-1x3"), series("ended", "1x3")], 3, []),
    },
    "RitaGuardrailsUnchecked": {
        "checks fail": ([series("verdict_wait_seconds", "0+60x35")], 35, [HINTS]),
        "a slow check": ([series("verdict_wait_seconds", "0+60x10 stale")], 35, []),
    },
    "RitaShardUnowned": {
        "owners and a standby": ([*shards("w1", "1x30"), *shards("w2", "1x30"), *BOTH_LIVE], 30, []),
        "a standby takes over": (
            [
                *shards("w2", "1x30", 1),
                series("shard_live", "1x9 stale", shard=0),
                series("shard_live", "_x10 0 1x20", "w2", shard=0),
            ],
            30,
            [],
        ),
        "one shard is not taken, and another is reported twice": (
            [*shards("w1", "1x30"), BOTH_LIVE[0], series("shard_live", "1x30", "w2", shard=0)],
            5,
            [SHARD_1],
        ),
        "a recovery never ends": (
            [*shards("w1", "1x30", 1), series("shard_live", "0x30", shard=0)],
            5,
            [SHARD_0],
        ),
        "every worker dies, and another experiment lives": (
            [*shards("w1", "1x5 stale", 1), series("shard_live", "1x5 stale", shard=0), *OTHER],
            30,
            [SHARD_0],
        ),
        "the same name lives in another namespace": (
            [
                *shards("w1", "1x30", 1, namespace="real"),
                series("shard_live", "1x30", "w2", shard=0, namespace="staging"),
            ],
            5,
            ['{experiment="hints", namespace="real", shard="0"}'],
        ),
        "no worker ever started": ([], 5, ["{}"]),
    },
    "RitaWorkerRestarting": {
        "a broker restarts": ([series("restarts_total", "0x5 20x55")], 60, []),
        "all the time": ([series("restarts_total", "0+2x60")], 30, [HINTS]),
    },
    "RitaWorkerWaiting": {
        "briefly": ([series("wait_seconds", "1 61 121 stale", shard=0, reason="ballot")], 20, []),
        "for another shard": ([series("wait_seconds", "1+60x10", shard=1, reason="ballot")], 6, [SHARD_1]),
        "for Kafka": ([series("wait_seconds", "1+60x10", reason="kafka")], 6, [HINTS]),
        "for Redis": ([series("wait_seconds", "1+60x10", shard=0, reason="redis")], 10, []),
    },
    "RitaBoundaryOverdue": {
        "on time": ([series("next_boundary_timestamp_seconds", "600x10 9000x30")], 40, []),
        "a tick is missed": ([series("next_boundary_timestamp_seconds", "600x40")], 25, [HINTS]),
        "ended": ([series("next_boundary_timestamp_seconds", "600x40"), series("ended", "1x40")], 40, []),
        "one experiment of four, while another project's of that name has ended": (
            [
                *(in_app(name, "next_boundary_timestamp_seconds", "600x40") for name in ("length", "b", "c")),
                in_app("hints", "next_boundary_timestamp_seconds", "9000x40"),
                in_app("b", "ended", "1x40"),
                in_app("c", "off", "1x40"),
                series("ended", "1x40", experiment="length"),
            ],
            25,
            [LENGTH],
        ),
        "no schedule, a week": ([series("last_boundary_timestamp_seconds", f"{-7 * DAY_S}x20")], 20, []),
        "no schedule, 9 days": ([series("last_boundary_timestamp_seconds", f"{-9 * DAY_S}x20")], 20, [HINTS]),
        "a monthly schedule": (
            [
                series("last_boundary_timestamp_seconds", f"{-9 * DAY_S}x20"),
                series("next_boundary_timestamp_seconds", f"{21 * DAY_S}x20"),
            ],
            20,
            [],
        ),
    },
    "RitaLagGrowing": {
        "catching up": ([series("lag_records", "9000000-100000x40", shard=0)], 40, []),
        "a burst": ([series("lag_records", "0x15 500000-100000x5 0x20", shard=0)], 40, []),
        "growing, across a move": (
            [
                series("lag_records", "20000+5000x14 stale", shard=1),
                series("lag_records", "_x15 95000+5000x20", "w2", shard=1),
            ],
            22,
            [SHARD_1],
        ),
        "a trickle that is stuck": (
            [series("lag_records", "0+3x40", shard=0), series("lag_seconds", "0+60x40", shard=0)],
            25,
            [SHARD_0],
        ),
    },
    "RitaRelayBehind": {
        "one relays and one stands by": (
            [series("relay_partitions", "6x30"), series("relay_partitions", "0x30", "w2")],
            30,
            [],
        ),
        "it died": ([series("relay_partitions", "6x5 stale")], 20, [HINTS]),
        "it cannot join": ([series("relay_partitions", "0x30")], 20, [HINTS]),
        "growing": ([series("relay_lag_records", "0+5000x30")], 25, [HINTS]),
    },
    "RitaCheckpointStale": {
        "busy, then idle": ([series("checkpoint_age_seconds", "5x10 0x20", shard=0)], 30, []),
        "Redis is down": ([series("checkpoint_age_seconds", "0+60x20", shard=0)], 10, [SHARD_0]),
    },
    "RitaRetentionNearCheckpoint": {
        "keeping up": ([ONE_HOUR, series("recovery_point_timestamp_seconds", "0+60x60", shard=0)], 60, []),
        "far from the limit": ([TWO_DAYS, STUCK_POINT], 60, []),
        "past half of it": ([ONE_HOUR, STUCK_POINT], 40, [SHARD_0]),
        "no worker is left": (DIES, 50, [SHARD_0]),
        "stopped for 6 days of 30": (STOPPED_WITH_30_DAYS, 6 * 24 * 60, [], "1h"),
        "stopped for 8 days of 30": (STOPPED_WITH_30_DAYS, 8 * 24 * 60, [SHARD_0], "1h"),
        "stopped with no limit": (STOPPED_WITH_30_DAYS[1:], 8 * 24 * 60, [], "1h"),
        "ended and stopped": ([*STOPPED_WITH_30_DAYS, series("ended", "1x1 stale")], 8 * 24 * 60, [], "1h"),
        "stopped with one of two experiments ended": (
            [*APP_STOPPED, in_app("length", "ended", "0x1 stale")],
            8 * 24 * 60,
            ['{experiment="app", shard="0"}'],
            "1h",
        ),
        "stopped with both ended": (
            [*APP_STOPPED, in_app("length", "ended", "1x1 stale")],
            8 * 24 * 60,
            [],
            "1h",
        ),
        "the limit was lifted": ([DIES[1], series("shards", "1x60"), STUCK_POINT], 60, []),
    },
    "RitaRejectedShareHigh": {
        "1%": (records("0+1000x60", "0+10x60"), 60, []),
        "a handful": (records("0+2x30", "0+1x30"), 30, []),
        "10% over two shards": (
            records("0+1000x60", "0+200x60") + records("0+1000x60", "0x60", "w2", 1),
            20,
            [HINTS],
        ),
        "10% of what the relay tries to copy": (
            [
                series("relay_records_total", f"0+{count}x30", fate=fate)
                for fate, count in {"copied": 90, "rejected": 10, "skipped": 9000, "no_arm": 900}.items()
            ],
            20,
            [HINTS],
        ),
        "old rejections arrive with a shard": (
            records("_x10 901000+1000x50", "_x10 900000x50", "w2"),
            60,
            [],
        ),
        "4%, all while the shard was away": (
            records("0+200x4 stale _x4 2000x50", "0x4 stale _x4 80x50")
            + records("_x5 1000+100x4 stale", "_x5 0+20x4 stale", "w2"),
            60,
            [],
        ),
    },
    "RitaOutsidersExposed": {
        "a few": ([in_app("length", "misexposed_total", "0+1x5 5x30", shard=0)], 30, []),
        "old ones arrive with a shard": (
            [in_app("length", "misexposed_total", "_x5 900x30", shard=0)],
            30,
            [],
        ),
        "after the end": (
            [in_app("length", "misexposed_total", "0+50x30", shard=0), in_app("length", "ended", "1x30")],
            30,
            [],
        ),
    },
    "RitaUncreditedShareHigh": {
        "for minutes after a boundary": (
            events(applied="0+1000x120", wrong_arm="0+300x10 3000x110", late="0x120"),
            120,
            [],
        ),
        "in a small experiment beside a large one": (
            events(of="length", applied="0+80x90", late="0+20x90", outside="0+900x90", unrelated="0+9000x90")
            + events(of="large", applied="0+10000x90", late="0x90"),
            70,
            [LENGTH],
        ),
        "all the time": (events(applied="0+860x90", wrong_arm="0+70x90", late="0+70x90"), 70, [HINTS]),
    },
}


@pytest.mark.parametrize(("alert", "case"), [(alert, case) for alert in CASES for case in CASES[alert]])
def test_an_operational_alert(tmp_path, alert, case):
    check(tmp_path, alert, *CASES[alert][case])


@pytest.mark.parametrize(
    ("world", "settings", "firing"),
    [
        (PAPER_WORLDS[4].but(periods=30), {}, []),
        (PAPER_WORLDS[4].but(periods=30, individuals=10_000, presence=0.1), {}, []),
        (NO_DIFFERENCE.but(periods=30), {}, [HINTS]),
        (NO_DIFFERENCE.but(periods=30), {"caliper": 0.05}, []),
    ],
    ids=["settling", "settling slowly, as most are absent", "nothing to learn", "the runbook's remedy"],
)
def test_the_switch_rate_alert(tmp_path, world, settings, firing):
    check(tmp_path, "RitaSwitchRateNotSettling", exported(world, **settings)[1], 80, firing)


@pytest.mark.parametrize(("answers", "firing"), [(None, []), (1, [HINTS])])
def test_the_ties_alert(tmp_path, answers, firing):
    inputs = exported(PAPER_WORLDS[4].but(periods=2, answers=answers))[1]
    check(tmp_path, "RitaResponsesTied", inputs, 40, firing)


@pytest.mark.parametrize("settings", [{}, {"caliper": 0.05, "holdout": 0.1}])
def test_an_honest_drift_to_80_20_is_no_mismatch(tmp_path, settings):
    summary, inputs = exported(PAPER_WORLDS[1].but(individuals=100_000, periods=8), **settings)
    assert summary.arms["A"].count > 0.8 * summary.ranked
    check(tmp_path, "RitaSampleRatioMismatch", inputs, 20, [])


@pytest.mark.parametrize("periods", [1, 8])
def test_a_tenth_of_one_arm_going_silent_is_a_mismatch(tmp_path, periods):
    inputs = exported(PAPER_WORLDS[1].but(individuals=100_000, periods=periods), silenced=0.1)[1]
    check(tmp_path, "RitaSampleRatioMismatch", inputs, periods - 1, [HINTS])


def project_of(experiments):
    tables = {"project": {"name": "app"}, "metrics": {"score": {"measure": "mean"}}, "experiments": {}}
    for name, settings in experiments.items():
        tables["experiments"][name] = {"arms": ["A", "B"], "metric": "score"} | settings
    return Config(**tables), Driver(tables)


@pytest.mark.parametrize(
    ("trouble", "count", "alert", "firing"),
    [
        ({"arms": {"length": "B"}}, 2, "RitaOutsidersExposed", [LENGTH]),
        ({"arms": {"length": "A"}}, 2, "RitaOutsidersExposed", []),
        ({"arms": {"length": "no such arm"}}, 10, "RitaRejectedShareHigh", [LENGTH]),
        ({"individual": ""}, 10, "RitaRejectedShareHigh", []),
        ({"individual": ""}, 30, "RitaRejectedShareHigh", [APP]),
    ],
    ids=["an outsider on B", "on the default", "one experiment's arm", "3% of the stream", "9% of it"],
)
def test_trouble_in_a_project_names_only_where_it_is(tmp_path, trouble, count, alert, firing):
    """Nobody is eligible for `length`, and the other records are about `hints`."""
    config, driver = project_of({"hints": {}, "length": {"eligible": {"course": ["fr"]}}})
    scrapes = []
    for _ in range(15):
        driver.send(*({"type": "enroll", "individual": f"u{n}", "arms": {"hints": "A"}} for n in range(300)))
        driver.send(*[{"type": "enroll", "individual": "u0"} | trouble] * count)
        scrapes.append(scraped(config, driver.shards[0].state))
    check(tmp_path, alert, as_series(scrapes), 25, firing)


def test_a_scrape_of_500_experiments_stays_small():
    config, driver = project_of({f"e{number}": {"enroll": "outcome"} for number in range(500)})
    driver.send(*({"individual": f"u{number}", "values": {"score": number}} for number in range(4)))
    driver.command("boundary", experiment="*")
    samples = scraped(config, driver.shards[0].state)
    assert sum(name == "switch_rate" for name, *_ in samples) == 500
    assert len(samples) < 35 * 500


def test_every_alert_is_tested_and_has_a_runbook_entry():
    promtool("check", "rules", ALERTS)
    from_the_core = {"RitaSwitchRateNotSettling", "RitaResponsesTied", "RitaSampleRatioMismatch"}
    assert {rule["alert"] for rule in RULES} == set(CASES) | from_the_core
    for rule in RULES:
        page, anchor = rule["annotations"]["runbook"].split("#")
        assert anchor == rule["alert"].lower()
        assert f"\n### {rule['alert']}\n" in (ROOT / page).read_text()


def test_the_manual_lists_every_metric():
    listed = re.findall(r"^\| `rita_(\w+)`", (ROOT / "docs/monitoring.md").read_text(), re.MULTILINE)
    assert {name.removesuffix("_total") for name in listed} == METRICS
