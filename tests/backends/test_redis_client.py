"""The connection to Redis: failovers, many threads, and users with few rights."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from redis import Redis

from stream_rita import Client
from stream_rita.backends.redis import client as redis_client
from stream_rita.local import RedisServer, Servers, running
from tests.support.lookups import asking, post
from tests.support.proxy import Proxy
from tests.support.servers import send, wait_until


@pytest.fixture
def pair():
    """Two Redis servers, and a proxy that leads to the first."""
    old, new = (RedisServer({"repl-diskless-sync-delay": 0}) for _ in range(2))
    with running(old, new), Proxy(old.port) as proxy:
        yield old, new, proxy


def test_checkpoints_and_lookups_follow_a_swap_of_primary_and_replica(servers, live, pair):
    old, new, proxy = pair
    send(new, "REPLICAOF", "127.0.0.1", old.port)
    experiment = live(Servers(servers.bootstrap, f"redis://127.0.0.1:{proxy.port}/0"))
    server, worker = experiment.start("serve"), experiment.worker()
    client = Client.from_config(experiment.path, lookup_timeout_s=30)
    experiment.command("override", individual="u", arm="A")

    def arms():
        return client.arm("u"), post(server, f"/{experiment.name}", asking("u"))[1]["value"]

    server.ready()
    experiment.wait_until(lambda: client.arm("u").reason == "override" and send(new, "DBSIZE") > 0)
    assert arms() == ("A", "A")

    # The old primary is not let in as a replica yet, so whoever stays connected to it reads old data.
    send(new, "REPLICAOF", "NO", "ONE")
    send(new, "ACL", "SETUSER", "default", "-psync", "-sync")
    send(old, "REPLICAOF", "127.0.0.1", new.port)
    proxy.target = new.port
    experiment.command("override", individual="u", arm="B")
    # Sooner than connections are renewed anyway.
    wait_until(lambda: arms() == ("B", "B"), "lookups give the new arm", redis_client.RECONNECT_EVERY_S / 2)
    assert worker.metric("rita_restarts_total") == [0]


def test_a_connection_leaves_an_old_primary_that_was_never_demoted(servers, live, pair, monkeypatch):
    _, new, proxy = pair
    monkeypatch.setattr(redis_client, "RECONNECT_EVERY_S", 0.1)
    experiment = live(Servers(servers.bootstrap, f"redis://127.0.0.1:{proxy.port}/0"))
    client = redis_client.connect_redis(experiment.connection.config)
    client.set("server", "old")
    send(new, "SET", "server", "new")
    proxy.target = new.port
    wait_until(lambda: client.get("server") == b"new", "it reads the new primary")


def test_one_client_serves_300_simultaneous_lookups(servers, live):
    with RedisServer() as redis, Redis.from_url(redis.url) as admin, ThreadPoolExecutor(300) as pool:
        experiment = live(Servers(servers.bootstrap, redis.url))
        worker = experiment.worker()
        experiment.checkpointed()
        worker.kill()
        client = Client.from_config(experiment.path, lookup_timeout_s=60)
        expected = client.arms(range(300))

        admin.execute_command("CLIENT", "PAUSE", 60_000, "WRITE")  # This holds every script.
        lookups = [pool.submit(client.arm, individual) for individual in expected]
        wait_until(
            lambda: admin.info("clients")["blocked_clients"] >= 300 or any(each.done() for each in lookups),
            "every lookup waits for Redis",
        )
        admin.execute_command("CLIENT", "UNPAUSE")
        assert [lookup.result() for lookup in lookups] == list(expected.values())


def test_a_user_without_the_dangerous_commands_can_run_an_experiment(servers, live):
    with RedisServer() as redis:
        send(redis, "ACL", "SETUSER", "rita", "on", ">a-password", "~rita:*", "+@all", "-@dangerous")
        experiment = live(Servers(servers.bootstrap, redis.url.replace("//", "//rita:a-password@")))
        experiment.command("override", individual="u", arm="B")
        worker = experiment.worker()
        experiment.checkpointed()
        client = Client.from_config(experiment.path, lookup_timeout_s=30)
        experiment.wait_until(lambda: client.arm("u").reason == "override")
        assert "the eviction policy is not checked" in worker.log
