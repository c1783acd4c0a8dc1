from contextlib import closing

import pytest

from stream_rita.core.events.commands import Settings
from stream_rita.core.settings import Experiment
from stream_rita.study.baselines import Rct
from stream_rita.study.simulation import CorePolicy, run
from stream_rita.study.worlds import PAPER_WORLDS, Realisation
from tests.support.commands import LiveProject, design


@pytest.mark.parametrize(("measure", "shards"), [("mean", 1), ("level", 2), ("sum", 1)])
def test_a_world_through_kafka_gains_what_the_simulator_gains(live, measure, shards):
    experiment = live(measure=measure, shards=shards, holdout=0.1)
    experiment.worker()
    size = ("--individuals", 300, "--periods", 8, "--events-per-period", 2)
    result = experiment.json("replay", "--world", 4, "--seed", 5, *size)

    realisation = Realisation(PAPER_WORLDS[4].but(individuals=300, periods=8), seed=5)
    tracks = run(realisation, Experiment(**experiment.settings), {"policy": CorePolicy, "rct": Rct})
    assert result["gain"] == pytest.approx(tracks["policy"].gains(tracks["rct"]).mean())
    baselines = 300 * (measure == "level")
    assert (result["periods"], result["outcomes"]) == (8, 4800 + baselines)
    assert {fate: count for fate, count in result["events"].items() if count} == {"applied": 5100 + baselines}


def test_it_keeps_to_its_rate_and_out_of_an_experiment_in_use(live):
    experiment = live()
    experiment.worker()
    world = ("replay", "--world", 1, "--individuals", 100, "--periods", 2)
    assert experiment.json(*world, "--rate", 400)["sent_per_second"] <= 400
    assert "--append" in experiment.run(*world, check=False).stderr
    assert experiment.json("status")["period"] == 3
    assert experiment.json(*world, "--append")["summary"]["period"] == 4


def test_status_accounts_for_every_row_of_a_real_log(live, shared_data):
    experiment = live()
    experiment.worker().ready()
    columns = ("--individual", "user_id", "--time", "timestamp", "--value", "correct")
    done = experiment.run("replay", shared_data / "kddcup_algebra05.csv", *columns, "--period", "1d")
    assert "estimates no benefit" in done.stdout

    status = experiment.json("status")
    assert status["records"] == status["events"]["applied"] == 129_998
    assert (status["enrolled"], status["period"], status["lag"]) == (114, 283, 0)
    assert sum(summary["responded"] == 0 for summary in experiment.read("periods")) == 63


def test_a_log_can_be_sent_before_any_worker_runs(live, tmp_path):
    log = tmp_path / "log.csv"
    log.write_text(
        "\ufeffindividual;time;value\n"
        "007;2024-03-03 09:00;0,5\n7;2024-03-01 10:00;1\n007;2024-03-01 23:59;0,25\n"
    )
    experiment = live()
    assert experiment.json("replay", log)["periods"] == 3
    experiment.worker()
    summaries = experiment.summaries(3)
    assert [(s["time"][:10], s["responded"]) for s in summaries] == [
        ("2024-03-02", 2),
        ("2024-03-03", 0),
        ("2024-03-04", 1),
    ]
    assert [d["previous"]["response"] for d in experiment.decisions()["007"][1:]] == [0.25, 0.5]
    assert "last boundary" in experiment.run("replay", log, "--append", check=False).stderr


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (
            ["s1,2024-01-14,1,0.0", "s2,2024-01-13,0,1.0"],
            "2 rows. In data row 1, the arm '0.0' is not one of",
        ),
        (["s1,2024-01-13,1,0", "s2,2024-01-14,80,"], "1 row. In data row 2, the value 80.0 is outside"),
        (["s1,2024-01-13,1,0", "s" * 257 + ",2024-01-14,0,1"], "data row 2, the individual 'sss"),
    ],
    ids=["arm", "range", "id"],
)
def test_nothing_is_sent_from_a_log_with_a_row_that_the_worker_would_reject(live, tmp_path, rows, message):
    log = tmp_path / "log.csv"
    log.write_text("\n".join(["individual,time,value,arm", *rows]))
    experiment = live(arms=["0", "1"], range=[0, 1])
    refused = experiment.run("replay", log, "--arm", "arm", check=False)
    assert refused.returncode == 1
    assert message in refused.stderr
    assert experiment.read("outcomes") == experiment.read("control") == []


def test_a_log_is_checked_against_the_recorded_range_of_each_period(live, tmp_path):
    experiment = live()  # Its config has no range.
    experiment.connection.prepare()
    for high in (1, 100):  # The second waits for the next boundary.
        experiment.connection.command(Settings(experiment=Experiment(**experiment.settings, range=(0, high))))
    log = tmp_path / "log.csv"
    log.write_text("individual,time,value\ns1,2024-01-13,80\ns1,2024-01-14,80\n")
    assert "1 row. In data row 1," in experiment.run("replay", log, check=False).stderr
    log.write_text("individual,time,value\ns1,2024-01-13,1\ns1,2024-01-14,80\n")
    assert "Sent 2 outcomes and closed 2 periods" in experiment.run("replay", log).stdout


def test_a_world_and_a_log_drive_several_experiments_at_once(servers, tmp_path):
    metrics = {"score": {"measure": "mean"}, "rating": {"measure": "level"}, "time": {"measure": "sum"}}
    experiments = {
        "alone": design(metric="score"),
        "rated": design(metric="rating"),
        "french": design(metric="time", eligible={"course": "fr"}),
        "half": design(metric="time", eligible={"course": ["fr", "es"]}, traffic=0.5),
    }
    with closing(LiveProject(servers, tmp_path, experiments, metrics, shards=2)) as project:
        project.worker().ready()
        (log := tmp_path / "log.csv").write_text("individual,time,value\ns1,2024-01-13,1\ns2,2024-01-14,0\n")
        sent = project.parsed("replay", log, "--experiment", "alone")
        assert (sent["periods"], sent["summary"]["enrolled"], sent["summary"]["responded"]) == (2, 2, 1)

        size = ("--individuals", 300, "--periods", 4, "--seed", 5)
        result = project.parsed("replay", "--world", 4, "--all", "--append", *size)
        status = project.parsed("status")["experiments"]
        rated = project.connection.config.settings.project.experiments["rated"]
    realisation = Realisation(PAPER_WORLDS[4].but(individuals=300, periods=4), seed=5)
    tracks = run(realisation, rated, {"policy": CorePolicy, "rct": Rct})
    assert result["gains"]["rated"] == pytest.approx(tracks["policy"].gains(tracks["rct"]).mean())
    assert [each["period"] for each in status.values()] == [7, 5, 5, 5]
    assert [status[name]["enrolled"] for name in ("alone", "rated", "french")] == [302, 300, 150]
    assert 110 < status["half"]["enrolled"] < 190
    assert not any(each["misexposed"] or each["events"]["wrong_arm"] for each in status.values())
    assert (result["outcomes"], result["events"]["rejected"]) == (300 * 5, 0)
