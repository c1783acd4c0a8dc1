"""The launcher leaves nothing behind, and says why when it cannot start."""

import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from redis import Redis

from stream_rita.core.errors import RitaError
from stream_rita.local import KafkaServer, RedisServer, free_port, program, running
from stream_rita.local.install import install_once, java, kafka_jars
from tests.support.servers import wait_until

PARENT = """
from stream_rita.local import RedisServer, local_servers
with {}:
    print("up", flush=True)
    input()
"""


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("stream_rita.local.install._cache", lambda: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture
def put_on_path(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    def put(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
        return tmp_path / name

    return put


@pytest.mark.parametrize(
    ("block", "ending"),
    [
        ("RedisServer()", None),
        ("RedisServer()", signal.SIGINT),
        ("RedisServer()", signal.SIGTERM),
        ("local_servers()", signal.SIGKILL),
    ],
)
def test_nothing_outlives_the_parent(block, ending, tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", PARENT.format(block)],
        env={**os.environ, "TMPDIR": str(tmp_path)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        process_group=0,
    ) as parent:
        assert parent.stdout.readline() == b"up\n"
        children = psutil.Process(parent.pid).children(recursive=True)
        assert "redis-server" in {child.name() for child in children}
        assert any(tmp_path.glob("stream-rita-*"))
        listeners = [
            c for child in children for c in child.net_connections() if c.status == psutil.CONN_LISTEN
        ]
        assert {listener.laddr.ip.removeprefix("::ffff:") for listener in listeners} == {"127.0.0.1"}

        if ending:
            os.killpg(parent.pid, ending)  # To the whole job, as a terminal would.
        else:
            parent.communicate(b"\n")
        assert parent.wait() == (-ending if ending else 0)

    wait_until(lambda: not any(map(alive, children)), "the servers are gone")
    wait_until(lambda: not any(tmp_path.glob("stream-rita-*")), "their data is gone")


def test_a_free_port_goes_to_nobody_else_before_its_server_starts():
    reserved = {free_port() for _ in range(300)}
    for _ in range(1000):  # Without the reservation, dozens of these would collide.
        with socket.create_server(("127.0.0.1", 0)) as other:
            assert other.getsockname()[1] not in reserved
    socket.create_server(("127.0.0.1", reserved.pop())).close()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a server bind a port that is held")
def test_a_stopped_server_keeps_its_port(monkeypatch):
    def unreserved_port():
        """As `free_port` gives it, once its minute is over."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            return probe.getsockname()[1]

    monkeypatch.setattr("stream_rita.local.server.free_port", unreserved_port)
    with RedisServer() as server, socket.socket() as other:
        server.kill()
        with pytest.raises(OSError, match="in use"):
            other.bind(("127.0.0.1", server.port))
        server.start()


def test_a_server_outlives_the_thread_that_started_it():
    with RedisServer() as server:
        server.kill()
        thread = threading.Thread(target=server.start)
        thread.start()
        thread.join()
        assert Redis.from_url(server.url).ping()


@pytest.mark.parametrize("end", [RedisServer.stop, RedisServer.kill])
def test_a_restart_keeps_port_and_data(end):
    with RedisServer({"appendonly": "yes", "appendfsync": "always"}) as server:
        url = server.url
        Redis.from_url(url).set("kept", "yes")
        end(server)
        assert server.process.returncode == (0 if end is RedisServer.stop else -signal.SIGKILL)
        server.start()
        assert Redis.from_url(url).get("kept") == b"yes"


def test_a_failed_start_shows_the_log_and_takes_the_other_servers_down():
    healthy, blocked = RedisServer(), RedisServer()
    directories = [healthy.directory, blocked.directory]
    message = rf"(?s)Redis exited .*:{blocked.port}\. .*try again.*Address already in use"
    with (
        socket.create_server(("127.0.0.1", blocked.port)),
        pytest.raises(RitaError, match=message),
        running(healthy, blocked),
    ):
        pass
    assert healthy.process.poll() is not None
    assert not any(directory.exists() for directory in directories)


def test_a_server_that_hangs_is_killed(put_on_path):
    put_on_path("redis-server", "exec sleep 600")
    server = RedisServer()
    server.launch()
    with pytest.raises(RitaError, match=r"Redis was not ready after 0\.1 s\. Check"):
        server.wait_until_ready(timeout_s=0.1)
    assert server.process.returncode == -signal.SIGKILL
    server.close()


def test_a_bad_kafka_setting_is_named_without_a_stack_trace():
    with pytest.raises(RitaError, match=r"(?s)Kafka could not.*num\.partitions") as error:
        KafkaServer({"num.partitions": "many"}).__enter__()
    assert "\tat " not in str(error.value)


def test_a_program_on_path_is_used_as_it_is(put_on_path, cache):
    path = put_on_path("helm", "true")
    assert program("helm", "kubernetes-helm") == path
    assert not cache.exists()


@pytest.mark.parametrize("version", ["1.8", "11", ""])
def test_an_old_or_broken_java_gives_way_to_the_installed_one(version, put_on_path, cache):
    put_on_path("java", f"echo '    java.specification.version = {version}' >&2")

    def install(prefix):
        (prefix / "bin").mkdir()
        (prefix / "bin" / "java").touch()

    prefix = install_once("openjdk-21", install)
    assert java() == prefix / "bin" / "java"


def test_a_java_that_cannot_start_gives_way_to_the_installed_one(put_on_path, cache):
    put_on_path("java", "").write_bytes(b"built for another processor")
    prefix = install_once("openjdk-21", lambda prefix: (prefix / "bin").mkdir())
    (prefix / "bin" / "java").touch()
    assert java() == prefix / "bin" / "java"


def test_a_failed_download_names_cause_and_remedy(put_on_path, cache):
    put_on_path("java", "echo '    java.specification.version = 17' >&2")
    put_on_path("mvn", "echo 'No route to host'; exit 1")
    with pytest.raises(
        RitaError, match=r"(?s)could not download kafka-.*Check the network.*No route to host"
    ):
        kafka_jars()


def test_an_unusable_cache_names_the_remedy(cache):
    cache.write_text("a file, where a directory should be")
    with pytest.raises(RitaError, match="XDG_CACHE_HOME"):
        install_once("tool", lambda target: None)


def test_an_interrupted_install_starts_afresh(cache):
    def interrupted(target):
        (target / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        install_once("tool", interrupted)
    target = install_once("tool", lambda target: (target / "whole").touch())
    assert (target / "whole").exists()
    assert not (target / "half").exists()


def test_concurrent_starts_install_once(cache, capsys):
    installs, printed = [], []

    def all_have_begun():
        printed.append(capsys.readouterr().err)
        return "".join(printed).count("Installing tool") == 4

    def install(target):
        installs.append(target)
        wait_until(all_have_begun, "the others are waiting for this install")
        (target / "whole").touch()

    with ThreadPoolExecutor(4) as pool:
        whole = list(pool.map(lambda _: (install_once("tool", install) / "whole").exists(), range(4)))
    assert whole == [True] * 4
    assert len(installs) == 1
