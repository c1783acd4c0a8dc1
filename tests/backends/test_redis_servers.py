"""Sentinel, Valkey, and the rights that docs/servers.md lists.

A failover under load is in the fault table.
"""

import re
from pathlib import Path

import pytest
from redis import Redis
from redis.sentinel import Sentinel

from stream_rita import Client
from stream_rita.backends.ports import Stamp
from stream_rita.backends.redis.client import connect_redis, refuse_eviction
from stream_rita.backends.redis.store import RedisStore
from stream_rita.config import config_from
from stream_rita.core.errors import RitaError, Unavailable
from stream_rita.local import RedisServer, Servers, program
from tests.support.sentinel import redis_with_sentinels
from tests.support.servers import SecureRedis, redis_cluster, send, wait_until

MANUAL = (Path(__file__).resolve().parents[2] / "docs/servers.md").read_text()
RIGHTS = dict(re.findall(r"^ACL SETUSER (\w+) on >\S+ (.*)", MANUAL, re.MULTILINE))


class ValkeyServer(RedisServer):
    name = "Valkey"

    def prepare(self):
        return [program("valkey-server", "valkey-server"), *super().prepare()[1:]]


def config_with(**redis):
    return config_from(
        {"experiment": {"name": "hints", "arms": ["A", "B"], "measure": "mean"}, "redis": redis}
    )


@pytest.fixture(scope="module")
def watched():
    with redis_with_sentinels() as started:
        yield started


def test_mistakes_with_sentinels_are_explained_without_a_password(watched):
    first = watched.sentinels[0].url
    with pytest.raises(RitaError, match=r"Put it in redis\.sentinels"):
        connect_redis(config_with(url=first))
    for mistake in ({"sentinel_service": "rita"}, {"sentinels": [first.replace("@", "x@")]}):
        with pytest.raises(Unavailable, match="No sentinel knows") as raised:
            connect_redis(config_with(**watched.table | mistake))
        assert "for-sentinels" not in str(raised.value)
    with pytest.raises(RitaError, match="give both sentinels and sentinel_service"):
        config_with(sentinels=[first])


def test_a_reader_leaves_a_demoted_primary_although_the_first_sentinel_is_down(watched, monkeypatch):
    old, new = watched.roles()
    monkeypatch.setenv("STREAM_RITA_REDIS__SENTINELS", str(watched.table["sentinels"]).replace("'", '"'))
    # The database comes from the URL, and its port is not used.
    client = connect_redis(config_with(url=f"redis://127.0.0.1:{new.port}/3", sentinel_service="Rita"))

    def place():
        return client.config_get("port")["port"], client.client_info()["db"]

    assert place() == (str(old.port), 3)
    watched.sentinels[0].kill()
    send(watched.sentinels[1], "SENTINEL", "FAILOVER", "Rita")
    watched.wait_for_promotion(new)
    send(old, "REPLICAOF", "127.0.0.1", new.port)  # The sentinels would do this, some seconds later.
    wait_until(lambda: place() == (str(new.port), 3), "it reads the new primary", 15)


def test_the_urls_password_and_tls_apply_to_the_primary_that_the_sentinels_name(monkeypatch):
    with SecureRedis() as primary:
        monkeypatch.setattr(Sentinel, "discover_master", lambda *_: ("127.0.0.1", primary.port))
        url = primary.url.replace(f":{primary.port}/", "/")
        assert connect_redis(config_with(url=url, sentinels=[primary.url], sentinel_service="Rita")).ping()


@pytest.mark.parametrize("kind", [RedisServer, ValkeyServer])
def test_the_listed_rights_are_enough_and_each_is_used(kind, servers, live):
    with kind() as redis, Redis.from_url(redis.url, decode_responses=True) as admin:

        def url_of(user):
            return redis.url.replace("//", f"//{user}:a-password@")

        experiment = live(Servers(servers.bootstrap, url_of("worker")))
        for user, rules in RIGHTS.items():
            send(
                redis,
                "ACL",
                "SETUSER",
                user,
                "on",
                ">a-password",
                *rules.replace("hints", experiment.name).split(),
            )

        def used():
            """The commands since the last call, except this test's own and those that need no right."""
            names = {name.removeprefix("cmdstat_") for name in admin.info("commandstats")}
            admin.config_resetstat()
            return {f"+{name}" for name in names if not re.match("acl|auth|client|config|hello", name)}

        experiment.send([{"individual": name, "value": value} for name, value in {"a": 1, "b": 2}.items()])
        experiment.boundary()
        worker = experiment.worker()
        experiment.checkpointed(period=1)
        worker.stop()
        worker = experiment.worker().ready()  # It loads the checkpoint.
        experiment.command("forget", individual="b")
        experiment.boundary()
        experiment.checkpointed(period=2)
        experiment.wait_until(lambda: "cmdstat_hlen" in admin.info("commandstats"))  # An idle worker's check.
        worker.stop()
        assert used() == set(re.findall(r"\+\S+", RIGHTS["worker"]))

        admin.script_flush()
        used()
        client = Client.from_config(
            experiment.config_file({"redis": {"url": url_of("lookup")}}), lookup_timeout_s=30
        )
        assert client.arm("a") == experiment.decisions()["a"][-1]["arm"]
        assert used() - {"+info"} == set(re.findall(r"\+\S+", RIGHTS["lookup"]))
        # redis-py names itself with CLIENT as it connects, and goes on if that is refused.
        assert [each for each in admin.acl_log() if not each["object"].startswith("client")] == []


def test_the_listed_rights_are_enough_on_a_cluster():
    rules = [*RIGHTS["worker"].split(), *re.findall("On a cluster, add `(.*?)`", MANUAL)[0].split()]
    with redis_cluster() as cluster:
        for node in cluster.nodes:
            send(node, "ACL", "SETUSER", "worker", "on", ">a-password", *rules)
        client = connect_redis(config_with(url=cluster.url.replace("//", "//worker:a-password@")))
        refuse_eviction(client)
        store, stamp = RedisStore(client, "hints", 0), Stamp("journal", 1, 1)
        store.write(stamp, None, [([b"u"], [b"record"])], b"header", b"notice")
        assert list(store.scan(stamp)) == [{b"u": b"record"}]
        assert store.look_up(["u"]).records == [b"record"]
