"""A project of several experiments, as its operator and its app use it.

Each test has experiments of its own.
"""

import json
from contextlib import closing

import numpy as np
import pytest

from stream_rita import Client, RitaError
from stream_rita.admin.overrides import read_ids
from stream_rita.backends.redis.lookups import Lookups
from stream_rita.local import free_port
from tests.support.commands import LiveProject, design
from tests.support.console import get
from tests.support.lookups import post, told

PEOPLE = [f"u{n}" for n in range(60)]
EXPERIMENTS = {
    "hints": design(),
    "length": design(metric="lessons", eligible={"course": ["fr"], "paid": True}),
    "nobody": design(traffic=0, layer="lesson"),
    "pinned": design(),
}


@pytest.fixture(scope="module")
def project(servers, tmp_path_factory):
    with closing(LiveProject(servers, tmp_path_factory.mktemp("project"), EXPERIMENTS, shards=2)) as made:
        made.console_port = str(free_port())
        made.server = made.start("run", "--worker-port", "0", "--console-port", made.console_port).ready()
        made.caught_up()
        yield made
        assert made.server.stop() == 0, made.server.log


@pytest.fixture
def client(project):
    with Client.from_config(project.path, lookup_timeout_s=30, send_timeout_s=60) as made:
        yield made


def flags(project, individual, **attributes):
    body = json.dumps({"context": {"targetingKey": individual, **attributes}})
    return {flag["key"]: flag for flag in post(project.server, "", body)[1]["flags"]}


def test_run_starts_the_console(project):
    project.wait_until(lambda: "/experiments/hints" in get(f"http://127.0.0.1:{project.console_port}/")[1])


def test_lookups_exposures_status_and_show_agree(project, client):
    french = {"course": "fr", "paid": np.True_}
    before = {name: client.all_arms(name, attributes=french if name < "u3" else None) for name in PEOPLE}
    inside = [name for name in PEOPLE if before[name]["length"].probability]
    assert inside == [name for name in PEOPLE if name < "u3"]
    assert told(before["u0"]["nobody"]) == ("A", 1, None, "traffic")
    assert flags(project, "u0", course="fr", paid=True)["length"]["value"] == before["u0"]["length"]
    assert flags(project, "u0", course="de", paid=True)["length"] == {
        "key": "length",
        "value": "A",
        "variant": "A",
        "reason": "DEFAULT",
        "metadata": {"period": 1, "reason": "ineligible"},
    }

    for number, name in enumerate(PEOPLE):
        arms = {key: before[name][key] for key in ("hints", "length", "nobody")}
        client.expose(name, arms, attributes=french if name in inside else None, wait=False)
        client.record_values(name, {"correct": number / 60, "lessons": 1}, wait=False)
    client.expose("u9", {"length": "B", "nobody": "A"})  # An app that did not ask.
    client.enroll("stored", french)
    client.flush()
    project.caught_up()
    assert {name: told(arm) for name, arm in client.arms(inside, "length").items()} == {
        name: told(before[name]["length"]) for name in inside
    }
    assert flags(project, "stored", course=None)["length"]["reason"] == "SPLIT"
    assert flags(project, "stored", course="de")["length"]["reason"] == "DEFAULT"

    length = project.parsed("status")["experiments"]["length"]
    assert (length["enrolled"], length["misexposed"]) == (len(inside), 1)
    assert length["outside"] == {"unexposed": 60 - len(inside), "ineligible": 1}
    overview, one = project.printed("status"), project.printed("status", "--experiment", "hints")
    (line,) = (line for line in overview.splitlines() if line.startswith("nobody "))
    assert "0% of lesson" in line and "1 beyond its traffic" in line
    assert "Warning: 1 event from outside length named an arm other than its default, A." in overview
    assert "hints, running, period 1 open" in one and "Warning" not in one

    closed = {each["experiment"]: each["summary"]["ranked"] for each in project.parsed("close", "--all")}
    assert (closed["hints"], closed["length"], closed["nobody"]) == (60, len(inside), 0)
    assert "Closed period 2 of hints" in project.printed("close", "--experiment", "hints")
    assert [project.parsed("status", "--experiment", name)["period"] for name in ("hints", "length")] == [
        3,
        2,
    ]
    shown = project.parsed("show", "u1")["experiments"]
    assert {name: each["arm"] for name, each in shown.items()} == {
        name: client.arm("u1", name) for name in ("hints", "length")
    }
    assert "They have not entered nobody, pinned" in project.printed("show", "u1")
    assert "u9 is not enrolled in length" in project.printed("show", "u9", "--experiment", "length")


@pytest.mark.parametrize(
    "command",
    [
        ["status"],
        ["show", "u1"],
        ["close"],
        ["off"],
        ["pause"],
        ["end", "--arm", "A"],
        ["override", "u", "A"],
    ],
    ids=lambda command: command[0],
)
def test_an_unknown_experiment_gets_the_nearest(project, command):
    assert "no experiment 'lenght'; the nearest is length" in project.printed(
        *command, "--experiment", "lenght"
    )
    if command[0] not in ("status", "show"):
        assert "with --experiment: hints, length" in project.printed(*command)


def test_override_takes_a_file_of_ids(project, client, tmp_path):
    client.forget("gone")
    project.caught_up()
    listed, table = tmp_path / "ids.txt", tmp_path / "ids.csv"
    listed.write_bytes("\ufeff007\r\n\r\n qa é \r\ngone\r\n007".encode())
    table.write_text("name;User ID\nAda;007\n")

    def override(*arguments):
        said = project.printed("override", *arguments, "--experiment", "pinned")
        project.caught_up()
        return said, [arm.reason for arm in client.arms(["007", "qa é"], "pinned").values()]

    assert "Nothing was sent" in override("--file", listed, "C")[0]
    said, reasons = override("--file", listed, "B")
    assert "Put 2 individuals on B." in said and "forgotten: gone." in said
    assert reasons == ["override", "override"]
    assert override("--file", table, "--column", "user_id", "--clear")[1] == ["enrolled", "override"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("userId\nu1", "line 1 .* looks like a header"),
        ("u1\nu2,Ada", "line 2 .* --column"),
        ("1.23457E+11", "rounded by a spreadsheet"),
        ("\n \n", "has 0 ids"),
        ("u" * 257, "is not valid"),
        ("\n".join(map(str, range(10_001))), "has 10,001 ids"),
    ],
    ids=range(6),
)
def test_a_doubtful_list_of_ids_is_refused(tmp_path, text, words):
    (path := tmp_path / "ids.txt").write_text(text)
    with pytest.raises(RitaError, match=words):
        read_ids(path, None)


def test_a_client_with_an_older_file_sends_what_apply_has_added(project, client, monkeypatch):
    with pytest.raises(RitaError, match="none of the project's metrics"):
        client.record_values("late", {"seconds": 3})
    with pytest.raises(RitaError, match="no experiment 'pace'"):
        client.arm("late", "pace")
    project.metrics["seconds"] = {"measure": "sum"}
    project.experiments["pace"] = design(metric="seconds", policy="pooled")
    project.apply()
    client.record_values("late", {"seconds": 3}, arms={"pace": client.arm("late", "pace")})

    project.experiments["pace"] |= {"arms": ["A", "B", "C"]}
    project.metrics["correct"] = {"measure": "mean", "range": [0, 2]}
    project.apply()
    with pytest.raises(RitaError, match=r"`arms\.pace` is not in this experiment"):
        client.expose("late", {"pace": "C"})
    project.printed("close", "--experiment", "pace")
    client.expose("late", {"pace": "C"})
    monkeypatch.delattr(Lookups, "directory")  # Good events ask Redis nothing.
    client.record_values("late", {"correct": 2, "seconds": 1}, arms={"pace": "C"})
    with pytest.raises(RitaError, match="finite"):
        client.record_values("late", {"correct": float("nan"), "seconds": 1})
    project.caught_up()
    assert project.parsed("status")["rejections"] == {}


def test_apply_says_what_each_change_does(servers, tmp_path):
    experiments = {"hints": design(arms=["A", "B", "C"], policy="pooled", traffic=0.1), "old": design()}
    with closing(LiveProject(servers, tmp_path, experiments)) as project:
        assert project.apply().endswith("Recorded.\n")
        del project.experiments["old"]
        assert "old is missing, and has not ended" in project.apply()
        project.printed("end", "--arm", "A", "--experiment", "old")
        project.metrics["seconds"] = {"measure": "sum", "goal": "minimize"}
        project.experiments["hints"] = design(arms=["A", "B", "D"], policy="pooled", traffic=0.5, caliper=0.1)
        project.experiments["new"] = design(eligible={"course": "fr"})
        shown = project.apply("--dry-run")
        assert [" ".join(line.split()) for line in shown.splitlines()] == [
            *("metrics.seconds added", 'measure = "sum"', 'goal = "minimize"'),
            "experiments.old removed (its state is freed; its report still works, and its name cannot be "
            "used again)",
            *("experiments.new added", 'arms = ["A", "B"]', 'metric = "correct"', 'salt = "new"'),
            'eligible = {"course": ["fr"]}',
            'experiments.hints.arms add "D" (from the next boundary; learning is kept)',
            'experiments.hints.arms remove "C" (whoever is on it is drawn again at once)',
            "experiments.hints.caliper not set -> 0.1 (from the next boundary)",
            "experiments.hints.traffic 0.1 -> 0.5 (decides who enters from now on; those who are in stay)",
            "Nothing was changed.",
        ]
        assert project.apply() == shown.replace("Nothing was changed.", "Recorded.")
        assert "old was removed" in project.printed("off", "--experiment", "old")


def test_apply_shows_the_mapping_of_a_new_metric(servers, tmp_path):
    with closing(LiveProject(servers, tmp_path, {"hints": design()})) as project:
        project.apply()
        topic = f"{project.name}.rejected"  # Any topic that exists will do.
        project.tables["source"] = {"topic": topic, "fields": {"individual": "userId"}}
        project.metrics["hints"] = {"measure": "sum", "where": {"type": "hint"}, "value": "count"}
        shown = " ".join(project.apply("--dry-run").split())
        assert 'metrics.hints added where = {"type": ["hint"]} value = "count" measure = "sum"' in shown


def test_off_and_a_new_experiment_reach_lookups_with_no_worker(servers, tmp_path):
    with closing(LiveProject(servers, tmp_path, {"hints": design()}, shards=2)) as project:
        worker, client = project.worker(), Client.from_config(project.path, lookup_timeout_s=30)
        project.send([{"type": "enroll", "individual": name, "arms": {"hints": "A"}} for name in PEOPLE[:30]])
        project.caught_up()
        worker.kill()
        before = client.arms(PEOPLE, "hints")
        assert set(before.values()) == {"A", "B"}

        # Nothing here waits: each command has told the lookups by the time that it returns.
        project.printed("off", "--experiment", "hints")
        assert set(map(told, client.arms(PEOPLE, "hints").values())) == {("A", 1, None, "off")}
        assert "hints, off" in project.printed("status", "--experiment", "hints")
        project.experiments["tone"] = design()
        assert "must filter on the field `experiment`" in project.apply()
        assert set(client.arms(PEOPLE, "tone").values()) == {"A", "B"}
        project.printed("on", "--experiment", "hints")
        assert client.arms(PEOPLE, "hints") == before


def test_a_suggested_command_names_the_same_experiment(servers, tmp_path):
    with closing(LiveProject(servers, tmp_path, {"hints": design(), "tone": design()})) as project:
        project.apply()
        for command, suggested in (
            ("pause", "resume"),
            ("off", "on"),
            ("resume", "on"),
            ("override u1 B", "on"),
        ):
            said = project.printed(*command.split(), "--experiment", "tone")
            assert f"`stream-rita {suggested} --experiment tone`" in said
