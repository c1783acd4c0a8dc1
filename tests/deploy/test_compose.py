"""docker-compose.yml and the image, as far as they can be checked without a container engine."""

import json
import re
import shutil
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, closing
from pathlib import Path

import yaml

from stream_rita.config import load_config
from stream_rita.local import free_port, program
from stream_rita.local.install import KAFKA_VERSION, java, kafka_jars
from stream_rita.local.server import HOST
from stream_rita.local.workspace import Workspace
from tests.deploy.tools import IN_THE_IMAGE, LEFT_OUT, ROOT, compose_services, promtool, run
from tests.support.console import basic, get
from tests.support.live import COMMAND, PATIENCE_S
from tests.support.servers import wait_until

QUICK_START = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData"]


def mounts(service):
    """Files by where the container sees them."""
    return {each["target"]: Path(each["source"]) for each in service["volumes"] if each["type"] == "bind"}


class Stack:
    """Runs a service's own command, environment and health check, with its addresses moved to loopback."""

    def __init__(self, services, resources):
        self.services, self.resources, self.workspaces = services, resources, {}
        self.ports = {port: free_port() for port in ("9092", "9093", "19092", "6379", "8016", "8017", "9464")}

    def local(self, text):
        text = re.sub(r"(kafka|redis|(?<=//)):(?=\d)", f"{HOST}:", text)
        text = text.replace("0.0.0.0", HOST).replace("/var/lib/kafka/", "")
        return re.sub(r"\b\d{4,5}\b", lambda port: str(self.ports.get(port[0], port[0])), text)

    def start(self, name, *more):
        service = self.services[name]
        workspace = self.workspaces[name] = self.resources.enter_context(closing(Workspace()))
        env = {key: self.local(value) for key, value in service.get("environment", {}).items() if value}
        command = [*map(self.local, service.get("command") or []), *more]
        if "build" in service:
            shutil.copy(mounts(service)["/etc/stream-rita/rita.toml"], workspace.directory / "rita.toml")
            has_tools = service["build"].get("target") == "tools"
            return workspace.spawn([*(COMMAND if has_tools else IN_THE_IMAGE), *command], env)
        if name == "redis":
            return workspace.spawn([program(command[0], "redis-server"), *command[1:], "--bind", HOST])
        # The class by which the official image turns its environment into a config and formats its storage.
        jvm = [java(), *env["KAFKA_HEAP_OPTS"].split(), *QUICK_START, "-cp", kafka_jars() / "*"]
        setup = ["kafka.docker.KafkaDockerWrapper", "setup", "-D", "none", "-M", "none", "-F", "."]
        both = ["bash", "-c", f'"$@" {" ".join(setup)} && exec "$@" kafka.Kafka server.properties', "-"]
        return workspace.spawn([*both, *jvm], env)

    def wait_until_healthy(self, name):
        _, executable, *arguments = self.services[name]["healthcheck"]["test"]
        paths = {"python": sys.executable, "redis-cli": program("redis-cli", "redis-server")}
        check = [paths.get(executable, executable), *map(self.local, arguments)]

        def is_healthy():
            time.sleep(0.3)  # Each check is a process, and would starve the one that it waits for.
            return not subprocess.run(check, capture_output=True).returncode

        try:
            wait_until(is_healthy, name, PATIENCE_S)
        except AssertionError:
            raise self.workspaces[name].failure(f"{name} did not become healthy.") from None


def test_the_services_run_a_simulated_world_as_plain_processes():
    with ExitStack() as resources:
        # The lookup takes the simulated world's config too, so that there is a decision to look up.
        config = ROOT / "deploy/compose/simulated.toml"
        stack = Stack(compose_services(RITA_CONFIG=str(config), STREAM_RITA_SERVE__TOKEN="t0ken"), resources)
        names = ["kafka", "redis", "simulated-worker", "lookup", "console"]
        for name in names:  # All at once, as after a reboot, when nothing keeps their order.
            stack.start(name)
        for name in names:
            stack.wait_until_healthy(name)
        replay = stack.start("simulated-world", "--individuals", "100", "--periods", "2")
        assert replay.wait(PATIENCE_S) == 0, stack.workspaces["simulated-world"].output()

        request = urllib.request.Request(
            stack.local(f"http://{HOST}:8016/ofrep/v1/evaluate/flags/simulated-world"),
            b'{"context": {"targetingKey": "0-00000007"}}',
            {"Authorization": "Bearer t0ken"},
        )
        with urllib.request.urlopen(request, timeout=PATIENCE_S) as answer:
            assert json.load(answer)["metadata"]["period"] == 3

        front = stack.local(f"http://{HOST}:8017/")
        password = re.search(r'"password": "(.*?)"', stack.workspaces["console"].output())[1]
        assert get(front)[0] == 401
        wait_until(
            lambda: "/experiments/simulated-world" in get(front, Authorization=basic(f"me:{password}"))[1],
            "it shows the world",
        )

        # From outside, by the published ports.
        outside = {
            "STREAM_RITA_KAFKA__BOOTSTRAP_SERVERS": stack.local(f"{HOST}:9092"),
            "STREAM_RITA_REDIS__URL": stack.local(f"redis://{HOST}:6379/0"),
        }
        status = run(*COMMAND, "status", "--json", "--config", config, env=outside)
        assert json.loads(status.stdout)["enrolled"] == 100


def test_images_are_pinned_ports_are_on_loopback_and_what_is_mounted_exists():
    services = compose_services()
    for name, service in services.items():
        assert "build" in service or re.fullmatch(r"(\w+/)?\w+:v?\d+\.\d+\.\d+(-\w+)?", service["image"])
        assert all(port["host_ip"] == HOST for port in service.get("ports", []))
        assert all(path.is_file() for path in mounts(service).values())
        assert "healthcheck" in service or name == "simulated-world"
    assert services["kafka"]["image"] == f"apache/kafka:{KAFKA_VERSION}"
    for key in ("command", "environment", "healthcheck", "networks"):
        assert services["worker"][key] == services["simulated-worker"][key]


def test_every_read_only_worker_and_console_can_write_temporary_files():
    writable = {
        name: [each["target"] for each in service["volumes"] if not each.get("read_only")]
        for name, service in compose_services().items()
        if service.get("read_only") and service["command"][0] in ("worker", "console")
    }
    assert writable == {name: ["/tmp"] for name in ("worker", "simulated-worker", "console")}


def test_the_simulated_world_never_gets_the_users_config():
    services = compose_services(RITA_CONFIG=str(ROOT / "mine.toml"))
    config = {name: list(mounts(service).values()) for name, service in services.items()}
    assert (
        config["worker"] == config["lookup"] == config["relay"] == config["console"] == [ROOT / "mine.toml"]
    )
    assert config["simulated-worker"] == config["simulated-world"] == [ROOT / "deploy/compose/simulated.toml"]
    assert "--append" not in services["simulated-world"]["command"]
    assert len({load_config(path).name for path in ROOT.glob("deploy/compose/*.toml")}) == 2


def test_prometheus_and_grafana_find_what_compose_gives_them(tmp_path):
    services = compose_services()
    for target, source in mounts(services["prometheus"]).items():
        shutil.copy(source, tmp_path / Path(target).name)
    assert "rules found" in promtool("check", "config", tmp_path / "prometheus.yml").stdout
    config = yaml.safe_load((tmp_path / "prometheus.yml").read_text())
    [discovery] = config["scrape_configs"][0]["dns_sd_configs"]
    for scraped in (services["worker"], services["relay"]):
        assert discovery["names"] == scraped["networks"]["default"]["aliases"]
        assert str(discovery["port"]) in scraped["command"]

    files = {target: yaml.safe_load(path.read_text()) for target, path in mounts(services["grafana"]).items()}
    [source] = files["/etc/grafana/provisioning/datasources/stream-rita.yml"]["datasources"]
    assert source["url"] == f"http://prometheus:{services['prometheus']['ports'][0]['target']}"
    assert source["jsonData"]["timeInterval"] == config["global"]["scrape_interval"]
    [provider] = files["/etc/grafana/provisioning/dashboards/stream-rita.yml"]["providers"]
    home = services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert files[home]["panels"] and str(Path(home).parent) == provider["options"]["path"]


def test_the_image_copies_only_what_its_context_has_and_runs_the_worker_without_root():
    lines = [line.partition(" ") for line in (ROOT / "deploy/Dockerfile").read_text().splitlines()]
    copied = {
        name
        for word, _, rest in lines
        if word == "COPY" and "--from" not in rest
        for name in rest.split()[:-1]
    }
    allowed = set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert copied == allowed and all((ROOT / name).exists() for name in copied)
    last = {word: rest for word, _, rest in lines}
    assert LEFT_OUT == ["rattler", "duckdb"] and last["FROM"] == "base AS services"
    assert int(last["USER"].split(":")[0]) > 0
    assert json.loads(last["CMD"]) == compose_services()["worker"]["command"]
    assert f"{last['WORKDIR']}/rita.toml" in mounts(compose_services()["worker"])
