"""The Helm chart: linted, rendered, held against Kubernetes' schemas, and its containers run as processes."""

import json
import os
import re
import tomllib
import urllib.request
from contextlib import ExitStack, closing, suppress

import pytest
import yaml
from kubernetes_validate.utils import latest_version, validate

from stream_rita.cli.init import _filled
from stream_rita.local import free_port
from stream_rita.local.server import HOST
from stream_rita.local.workspace import Workspace
from tests.deploy.tools import CHART, DASHBOARD, IN_THE_IMAGE, RULES, helm, promtool, run

CONFIG = '[experiment]\nname = "hints"\narms = ["A", "B"]\nmeasure = "mean"\n'
SOURCE = '[source]\ntopic = "events"\nfields = { individual = "user", value = "score" }\n'
PROJECT = """
project = { name = "app", shards = 3 }
metrics.score = { measure = "mean", value = "score" }
experiments.hints = { arms = ["A", "B"], metric = "score" }
source = { topic = "events", fields = { individual = "user" } }
"""
EVERYTHING = {
    "config": PROJECT,
    "image": {"tag": "1", "pullSecrets": ["pull"]},
    "secrets": {"env": "passwords", "files": "certificates"},
    "relay": {"enabled": True},
    "console": {"enabled": True},
    "monitoring": {
        part: {"enabled": True, "labels": {"release": "watch"}}
        for part in ("podMonitor", "alerts", "dashboard")
    },
    "pods": {
        "labels": {"team": "learning"},
        "annotations": {"note": "yes"},
        "serviceAccountName": "rita",
        "nodeSelector": {"pool": "small"},
        "tolerations": [{"key": "spot", "operator": "Exists"}],
    },
}


def template(values, **options):
    arguments = ["template", "hints", CHART, "--namespace", "real", "--values", "-"]
    return helm(*arguments, input=json.dumps(values), **options)


def render(values):
    """Resources by kind and name."""
    return {
        (each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(template(values).stdout)
    }


def pod(resources, component):
    return resources["Deployment", f"hints-{component}"]["spec"]["template"]


@pytest.mark.parametrize("values", [{"config": CONFIG}, EVERYTHING], ids=["defaults", "everything"])
def test_it_lints_and_fits_the_oldest_and_newest_kubernetes(values):
    helm("lint", "--strict", CHART, "--values", "-", input=json.dumps(values))
    for (kind, _), resource in render(values).items():
        if kind not in ("PodMonitor", "PrometheusRule"):  # Those are the operator's.
            assert validate(resource, "1.30", strict=True) and validate(
                resource, latest_version(), strict=True
            )


def test_it_deploys_this_version():
    project = tomllib.loads((CHART.parents[1] / "pyproject.toml").read_text())["project"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == project["version"]


def test_each_selector_picks_its_own_pods_and_secrets_are_references():
    resources = render(EVERYTHING)
    pods = {component: pod(resources, component) for component in ("worker", "lookup", "relay", "console")}

    def picked(labels):
        return [name for name, each in pods.items() if labels.items() <= each["metadata"]["labels"].items()]

    for name, each in pods.items():
        for kind in ("Deployment", "PodDisruptionBudget"):
            assert picked(resources[kind, f"hints-{name}"]["spec"]["selector"]["matchLabels"]) == [name]
        assert each["spec"]["containers"][0]["envFrom"] == [{"secretRef": {"name": "passwords"}}]
    for name in ("lookup", "console"):
        assert picked(resources["Service", f"hints-{name}"]["spec"]["selector"]) == [name]
    [console] = pods["console"]["spec"]["containers"]
    assert console["image"] == "stream-rita:1-console"
    for each in (pods["console"]["spec"], pods["worker"]["spec"]):
        assert {"name": "scratch", "mountPath": "/tmp"} in each["containers"][0]["volumeMounts"]
        assert {"name": "scratch", "emptyDir": {}} in each["volumes"]
    assert picked(resources["PodMonitor", "hints"]["spec"]["selector"]["matchLabels"]) == list(pods)
    assert "Secret" not in {kind for kind, _ in resources}


@pytest.mark.parametrize(
    ("values", "replicas"),
    [
        ({"config": CONFIG}, 2),
        ({"config": CONFIG + "shards = 2"}, 3),
        (EVERYTHING, 4),
        ({"config": CONFIG, "worker": {"replicas": 0}}, 0),
    ],
)
def test_there_is_a_worker_for_each_shard_and_a_standby_unless_told_otherwise(values, replicas):
    assert render(values)["Deployment", "hints-worker"]["spec"]["replicas"] == replicas


@pytest.mark.parametrize(
    "text",
    [
        _filled(
            "short",
            name="hints",
            measure="mean",
            arms=["A", "B"],
            bootstrap="kafka:9092",
            redis_url="redis://app@redis:6379/0",
        ),
        "\ufeff" + CONFIG.replace("\n", "\r\n") + "# password = {{ .Values }} \\ é",
        CONFIG + '[kafka]\nssl.key.location = "/a"\nsasl.oauthbearer.token.endpoint.url = "https://b:1/c"',
    ],
    ids=["from init", "from Notepad", "no secret"],
)
def test_the_config_arrives_unchanged_and_a_change_restarts_the_pods(text):
    resources = render({"config": text})
    assert resources["ConfigMap", "hints-config"]["data"] == {"rita.toml": text}
    assert pod(resources, "worker") != pod(render({"config": CONFIG}), "worker")


@pytest.mark.parametrize(
    ("values", "remedy"),
    [
        ({}, "--set-file config="),
        ({"config": "name = hints"}, "not valid TOML"),
        ({"config": CONFIG, "relay": {"enabled": True}}, "[source]"),
        ({"config": CONFIG, "console": {"enabled": True}}, "STREAM_RITA_CONSOLE__PASSWORD"),
        ({"config": CONFIG, "worker": {"replica": 3}}, "replica"),
        *(
            ({"config": CONFIG + secret}, "secrets.env")
            for secret in (
                '[redis]\nurl = "rediss://:hunter2@redis:6379/0"',
                '[redis]\nurl = "redis://redis/0?password=hunter2"',
                '[redis]\nsentinels = ["redis://:hunter2@sentinel:26379"]',
                '[kafka]\n"sasl.password" = "hunter2"',
                '[kafka]\nssl.key.pem = "hunter2"',
                '[serve]\ntoken = "hunter2"',
                '[console]\npassword = "hunter2"',
                '[serve]\nevents_token = "hunter2"',
                SOURCE + 'schema_registry = { url = "https://a", "basic.auth.user.info" = "me:hunter2" }',
            )
        ),
    ],
)
def test_bad_values_are_refused_with_the_remedy(values, remedy):
    done = template(values, check=False)
    assert done.returncode and remedy in done.stderr
    assert "hunter2" not in done.stdout + done.stderr


@pytest.mark.parametrize(("config", "project"), [(CONFIG, "hints"), (PROJECT, "app")], ids=["short", "long"])
def test_it_ships_the_one_dashboard_and_the_alerts_narrowed_to_its_project(tmp_path, config, project):
    resources = render({"config": config, "monitoring": EVERYTHING["monitoring"]})
    board = resources["ConfigMap", "hints-dashboard"]["data"]["stream-rita.json"]
    assert json.loads(board) == json.loads(DASHBOARD.read_text())
    rules = resources["PrometheusRule", "hints"]["spec"]
    for shipped, rule in zip(rules["groups"][0]["rules"], RULES, strict=True):
        assert shipped | {"expr": ""} == rule | {"expr": ""}
        matchers = re.findall(r"rita_\w+(\{[^}]*)?", shipped["expr"])
        assert matchers and all(
            each.startswith(f'{{namespace="real", project="{project}"') for each in matchers
        )
    (tmp_path / "rules.yml").write_text(yaml.safe_dump(rules))
    promtool("check", "rules", tmp_path / "rules.yml")


def test_its_containers_pass_their_probes_without_what_the_image_leaves_out(live):
    app, experiment = live(), live()
    app.connection.prepare()  # Any topic will do as the app's.
    config = PROJECT.replace('"app"', f'"{experiment.name}"').replace("events", f"{app.name}.outcomes")
    resources = render({"config": config, "relay": {"enabled": True}})
    secret = {
        "STREAM_RITA_KAFKA__BOOTSTRAP_SERVERS": experiment.servers.bootstrap,
        "STREAM_RITA_REDIS__URL": experiment.servers.redis_url,
    }

    def passes(url):
        with suppress(OSError), urllib.request.urlopen(url, timeout=10):
            return True

    with ExitStack() as stack:
        processes, workspaces, probes = [], [], []
        for component in ("worker", "lookup", "relay"):
            [container] = pod(resources, component)["spec"]["containers"]
            workspace, port = stack.enter_context(closing(Workspace())), str(free_port())
            workspaces.append(workspace)
            for name, text in resources["ConfigMap", "hints-config"]["data"].items():
                (workspace.directory / name).write_text(text)
            local = {"0.0.0.0": HOST, str(container["ports"][0]["containerPort"]): port}
            processes.append(
                workspace.spawn([*IN_THE_IMAGE, *(local.get(a, a) for a in container["args"])], secret)
            )
            for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
                probes.append(f"http://{HOST}:{port}{container[probe]['httpGet']['path']}")

        def all_pass():
            for process, workspace in zip(processes, workspaces, strict=True):
                assert process.poll() is None, workspace.output()
            return all(map(passes, probes))

        experiment.wait_until(all_pass)
        with urllib.request.urlopen(
            probes[-1].replace("readyz", "metrics")
        ) as answer:  # As the alerts select it.
            assert re.search(f'rita_relay_partitions{{.*project="{experiment.name}"', answer.read().decode())
        status = [*IN_THE_IMAGE, "status", "--experiment", "hints"]
        assert "hints" in run(*status, cwd=workspace.directory, env=os.environ | secret).stdout
        for process in processes:
            process.terminate()
        assert [process.wait(30) for process in processes] == [0, 0, 0]
