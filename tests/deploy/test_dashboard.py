"""Every dashboard query, on a real Prometheus that scrapes real workers."""

import json
import math
import re
import time
from string import Template

from stream_rita.backends.connection import Connection
from stream_rita.config import load_config
from tests.deploy.tools import DASHBOARD, Prometheus, promtool
from tests.support.live import PATIENCE_S, toml
from tests.support.servers import wait_until

BOARD = json.loads(DASHBOARD.read_text())
QUERIES = {panel["title"]: [each["expr"] for each in panel.get("targets", [])] for panel in BOARD["panels"]}
INDIVIDUALS, PERIODS = 300, 3


def filled(query, project, window_s=60, experiment=None):
    """As Grafana sends it."""
    variables = {
        "namespace": ".*",
        "project": project.name,
        "experiment": experiment or project.name,
        "arm": "A",
    }
    return Template(query).substitute(variables, __rate_interval=f"{window_s}s", __interval="1s")


def test_the_dashboard_is_right_with_shards_a_standby_another_project_and_a_failover(live):
    ours, other = live(shards=2, caliper=0.05, holdout=0.5), live()
    design = {"arms": ["A", "B"], "metric": "score"}
    long_form = {
        "project": {"name": other.name},
        "metrics": {"score": {"measure": "mean"}},
        # One has the name of our experiment, and none has its project's name.
        "experiments": {
            ours.name: design | {"enroll": "outcome"},
            "length": design | {"traffic": 0.1, "eligible": {"course": ["fr"]}},
        },
    }
    other.path.write_text(
        "".join(f"{name} = {toml(table)}\n" for name, table in (long_form | other.tables).items())
    )
    other.connection = Connection(load_config(other.path))
    workers, stranger = [ours.worker() for _ in range(3)], other.worker()

    def panel(title, project=ours, target=0, experiment=ours.name):
        return prometheus.query(filled(QUERIES[title][target], project, experiment=experiment))

    def overview(*columns):
        [table] = [each for each in BOARD["panels"] if each["title"] == "All experiments"]
        titles = table["transformations"][1]["options"]["renameByName"]
        targets = {titles[f"Value #{each['refId']}"]: n for n, each in enumerate(table["targets"])}
        return [panel("All experiments", other, targets[column]) for column in columns]

    def settles(read, expected):
        def matches():
            seen[:] = [read()]
            return seen[0] == expected

        seen = []
        try:
            wait_until(matches, "Prometheus caught up", PATIENCE_S)
        except AssertionError:
            assert seen[0] == expected

    def rate_since(time_s):
        return filled(QUERIES["Events by fate"][0], ours, math.ceil(time.time() - time_s))

    def figures():
        titles = ["Enrolled", "Open period", "Ranked", "Arm shares", "Events since the start"]
        titles += ["Mean response by arm (not causal)", "Oscillation", "Shards without an owner"]
        return {title: panel(title) for title in titles}

    with Prometheus([worker.port for worker in [*workers, stranger]]) as prometheus:
        for worker in [*workers, stranger]:
            worker.ready()
        other.send([{"individual": "alone", "values": {"score": 1}, "arms": {"length": "B"}}])
        ours.send([{"individual": "private-name", "value": "high"}])
        ours.run("replay", "--world", 4, "--individuals", INDIVIDUALS, "--periods", PERIODS, "--append")

        last = ours.summaries(PERIODS)[-1]
        fates = dict.fromkeys(last["events"], 0) | {"applied": INDIVIDUALS * (PERIODS + 1), "rejected": 1}
        truth = {
            "Enrolled": {"": INDIVIDUALS},
            "Open period": {"": PERIODS + 1},
            "Ranked": {"": last["ranked"]},
            "Arm shares": {name: arm["enrolled"] / INDIVIDUALS for name, arm in last["arms"].items()},
            "Events since the start": fates,
            "Mean response by arm (not causal)": {n: arm["mean_response"] for n, arm in last["arms"].items()},
            "Oscillation": {"": last["switch_rate"]},
            "Shards without an owner": {"": 0},
        }
        settles(figures, truth)
        settles(lambda: (panel("Standbys"), panel("Enrolled", other)), ({"": 1}, {"": 1}))
        settles(lambda: panel("Outsiders since the start", other, experiment="length"), {"ineligible": 1})
        other.command("off", experiment="length")
        expected = {"State": (0, 3), "Traffic": (1, 0.1), "Enrolled": (1, 0), "Outsiders exposed": (0, 1)}
        settles(lambda: overview(*expected), [{ours.name: a, "length": b} for a, b in expected.values()])
        assert (panel("Experiments running", other), panel("Lag", other)) == ({"": 1}, {"0": 0})
        assert math.isclose(sum(panel("Probability of $arm").values()), 1)

        def without_data():
            every = [(title, panel(title, target=n)) for title in QUERIES for n in range(len(QUERIES[title]))]
            return [title for title, rows in every if not rows or not all(map(math.isfinite, rows.values()))]

        settles(without_data, [])
        settles(lambda: panel("Guardrails"), {"participation built_in": 1})
        for variable in BOARD["templating"]["list"][2:]:
            selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            options = prometheus.api(
                f"label/{label}/values", **{"match[]": filled(selector, other, 60, "length")}
            )
            choices = {
                "project": {ours.name, other.name},
                "experiment": {ours.name, "length"},
                "arm": {"A", "B"},
            }
            assert set(options) == choices[label]
        assert {rule["health"] for rule in prometheus.api("rules")["groups"][0]["rules"]} == {"ok"}

        # The standby reports the same figures once it has shard 0, and nothing wrong in between.
        owner = next(worker for worker in workers if worker.metric("rita_shard_live", shard="0"))
        promtool("check", "metrics", input=owner.get("/metrics")[1])
        settles(lambda: prometheus.query(rate_since(time.time() - 2)), dict.fromkeys(fates, 0))
        still_s = time.time()
        owner.kill()

        def moved():
            assert panel("Enrolled") in ({}, truth["Enrolled"])
            owners = panel("Who owns each shard")
            return list(owners.values()) == [1, 1] and not any(f":{owner.port} " in name for name in owners)

        wait_until(moved, "the shard moved", PATIENCE_S)
        settles(figures, truth)
        settles(without_data, [])
        assert panel("Standbys") == {"": 0}

        # A total that moves to another worker is no burst of events.
        settles(lambda: prometheus.query(rate_since(still_s)), dict.fromkeys(fates, 0))

    for worker in workers:
        lines = list(map(json.loads, worker.log.splitlines()))
        assert lines and all({"event", "level", "timestamp"} < set(line) for line in lines)
        assert {(line["project"], line["experiment"]) for line in lines} == {(ours.name, ours.name)}
        assert not any(name in worker.log for name in ["private-name", *ours.decisions()])


def test_panels_do_not_overlap_and_use_the_chosen_data_source():
    cells = [
        (x, y)
        for place in (panel["gridPos"] for panel in BOARD["panels"])
        for x in range(place["x"], place["x"] + place["w"])
        for y in range(place["y"], place["y"] + place["h"])
    ]
    assert len(set(cells)) == len(cells) and max(cells)[0] == 23
    assert len({panel["id"] for panel in BOARD["panels"]}) == len(QUERIES)
    assert {panel["datasource"]["uid"] for panel in BOARD["panels"] if "targets" in panel} == {
        "${datasource}"
    }
