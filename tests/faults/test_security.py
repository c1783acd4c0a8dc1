"""TLS, passwords and the least ACLs, on servers that demand them."""

import json
import os
import re
import secrets
import shlex
from collections import defaultdict
from contextlib import closing

import pytest
from confluent_kafka.admin import (
    AclBinding,
    AclBindingFilter,
    AclOperation,
    AclPermissionType,
    AdminClient,
    NewTopic,
    ResourcePatternType,
    ResourceType,
)

from stream_rita.backends.kafka.log import TOPICS, KafkaLog
from stream_rita.backends.kafka.publishing import Manifest, Publisher
from stream_rita.backends.kafka.relay_position import create_bookmarks, delete_relay_group
from stream_rita.backends.kafka.relay_wait import RelayWait
from stream_rita.config import config_from, load_config
from stream_rita.local import RedisServer, Servers, running
from tests.faults.checking import assert_fault_free
from tests.support.live import Live
from tests.support.servers import SecureKafka, SecureRedis, wait_until


@pytest.fixture(scope="module")
def secure():
    kafka, redis = SecureKafka(), SecureRedis()
    with running(kafka, redis):
        yield kafka, redis


@pytest.fixture
def admin(secure, tmp_path):
    """An experiment, as Kafka's administrator sees it."""
    kafka, redis = secure
    source = {"topic": f"events-{secrets.token_hex(4)}", "fields": {"individual": "who", "value": "score"}}
    tables = {"kafka": kafka.client_settings(), "source": source}
    with closing(Live(Servers(kafka.bootstrap, redis.url), tmp_path, tables, shards=2)) as live:
        yield live


def login(settings):
    return {
        f"STREAM_RITA_KAFKA__SASL_{key.upper()}": settings[f"sasl.{key}"] for key in ("username", "password")
    }


def printed_acls(live):
    """What the kafka-acls.sh commands of `init --print-acls` would add."""
    for words in filter(None, (shlex.split(line, comments=True) for line in printed(live))):
        words.remove("--add")
        options = defaultdict(list)
        for option, value in zip(words[1::2], words[2::2], strict=True):
            options[option.removeprefix("--")].append(value)
        (kind,) = options.keys() & {"topic", "group", "transactional-id"}
        (pattern,) = options.get("resource-pattern-type", ["literal"])
        for operation in options["operation"]:
            yield AclBinding(
                ResourceType[constant(kind)],
                *options[kind],
                ResourcePatternType[constant(pattern)],
                *options["allow-principal"],
                "*",
                AclOperation[constant(operation)],
                AclPermissionType.ALLOW,
            )


def printed(live):
    return live.run("init", "--print-acls").stdout.splitlines()


def constant(word):
    return re.sub(r"(?<=[a-z])-?(?=[A-Z])|-", "_", word).upper()


def grant(kafka, acls):
    client = AdminClient(kafka.client_settings())
    for answer in client.create_acls(acls).values():
        answer.result()
    anything = AclBindingFilter(
        ResourceType.ANY, None, ResourcePatternType.ANY, None, None, AclOperation.ANY, AclPermissionType.ANY
    )
    wait_until(lambda: set(acls) <= set(client.describe_acls(anything).result()), "the ACLs hold")


def unused(kafka, acls):
    """Those that, by the broker's log, allowed no request."""
    rule = r"resourceName=(\S+), patternType=\w+, principal=(\S+), host=\*, operation=(\w+)"
    used = set(re.findall(rule, kafka.workspace.output()))
    return {(acl.name, acl.principal, acl.operation.name) for acl in acls} - used


def test_each_role_works_under_the_printed_acls_and_needs_them_all(secure, admin, tmp_path):
    kafka, redis = secure
    roles = {role: kafka.add_user(role) for role in ("worker", "app", "operator", "relay")}
    acls = list(printed_acls(admin))
    grant(kafka, acls)

    worker = admin.worker(env=login(roles["worker"]))
    admin.wait_until(lambda: "does not let this user create it" in worker.log)
    assert f"--create --topic {admin.name}.outcomes --partitions 4" in worker.log
    admin.connection.prepare()
    worker.ready()

    app = Live(admin.servers, tmp_path, {"kafka": roles["app"]}, **admin.settings)
    app.connection = admin.connection  # Only its plain Kafka clients are the app's.
    grant(kafka, [AclBinding("group", f"{app.name}.test", "literal", "User:app", "*", "read", "allow")])
    app.send([*({"individual": f"u{n}", "value": n} for n in range(50)), b"not json"])

    def operate(*arguments):
        done = admin.run(*arguments, env=os.environ | login(roles["operator"]))
        return done.stdout + done.stderr

    said = [operate("close"), operate("override", "u1", "B"), operate("status", "--json")]
    assert said[0].startswith("Closed period 1") and json.loads(said[2])["workers"] == 1
    assert len(app.decisions()) == 50

    # Recovery reads topics that a running worker only writes.
    said.append(worker.get("/metrics")[1])
    assert worker.stop() == 0
    admin.empty_redis()
    heir = admin.worker(env=login(roles["worker"])).ready()
    admin.boundary()
    assert_fault_free(admin)
    said += [operate("verify"), operate("export", "--out", tmp_path / "export.csv")]

    source, log = admin.tables["source"]["topic"], admin.connection.log
    log.admin.create_topics([NewTopic(source, 1)])[source].result()
    create_bookmarks(log, load_config(admin.path))
    relay, producer = admin.start("relay", env=login(roles["relay"])).ready(), log.clients.producer()
    for event in (b'{"who": "u1", "score": 1}', b'{"who": "u1"}'):
        producer.produce(source, event)
    producer.flush()
    admin.wait_until(lambda: sum(relay.metric("rita_relay_records_total")) == 2)
    assert relay.stop() == 0 and "Trying again" not in relay.log
    assert admin.run("close", "--no-wait", env=os.environ | login(roles["operator"])).stderr == ""
    as_worker = config_from({"experiment": admin.settings, "kafka": admin.tables["kafka"] | roles["worker"]})
    assert RelayWait(KafkaLog(as_worker), source).waiting_for(0) is None
    # Without the group's offsets, the relay and `status` read the bookmarks.
    admin.wait_until(lambda: delete_relay_group(log))
    assert json.loads(operate("status", "--json"))["relay"]["events"]["copied"] == 1
    assert admin.start("relay", env=login(roles["relay"])).ready().stop() == 0

    assert "Trying again" not in heir.log and heir.stop() == 0

    def log_of(role):
        return Live(admin.servers, tmp_path, {"kafka": roles[role]}, **admin.settings).connection.log

    # A repair reads back whichever topics the last transaction wrote.
    with closing(log.writer(0)) as writer:
        for topic in ("decisions", "periods", "rejected", "history"):
            writer.append(topic, [b"{}"])
        writer.commit([b"entry"])
    log_of("worker").writer(0).close()
    with closing(Publisher(log_of("relay"), "relay-gone", ["rejected"], {})) as publisher:
        publisher.complete(Manifest("relay-gone", {"rejected": {0: (0, 1)}, "outcomes": {0: (0, 1)}}))

    assert unused(kafka, acls) == set()
    said += [
        worker.log,
        heir.log,
        relay.log,
        *(str(m.value()) for topic in TOPICS for m in admin.messages(topic)),
    ]
    for secret in (redis.password, *kafka.passwords.values()):
        assert secret not in "".join(said)


def complaints(live, env, cause):
    """All that a worker and `status` say with these settings. Both name the cause."""
    worker = live.worker(env=env)
    status = live.run("status", env=os.environ | env, check=False)
    assert status.returncode == 1 and cause in status.stderr
    live.wait_until(lambda: cause in worker.log)
    metrics = worker.get("/metrics")[1]
    assert "rita_restarts_total" in metrics and worker.get("/readyz")[0] == 503
    assert worker.stop() == 0 and "Traceback" not in worker.log
    return status.stdout + status.stderr + metrics + worker.log


def test_a_wrong_kafka_password_is_named_and_not_shown(admin):
    wrong = secrets.token_hex()
    assert wrong not in complaints(admin, {"STREAM_RITA_KAFKA__SASL_PASSWORD": wrong}, "uthentication")


def test_a_wrong_redis_password_is_named_and_not_shown(secure, admin):
    (_, redis), wrong = secure, secrets.token_hex()
    admin.connection.prepare()
    env = {"STREAM_RITA_REDIS__URL": redis.url.replace(redis.password, wrong)}
    assert wrong not in complaints(admin, env, "Check the user and password in redis.url")


class RedisWithoutLogins(RedisServer):
    """Like an old Redis or a proxy, it answers a login by quoting it back as an unknown command."""

    def prepare(self):
        return [*super().prepare(), "--rename-command", "HELLO", "", "--rename-command", "AUTH", ""]


def test_a_password_that_redis_echoes_is_not_shown(admin):
    password = secrets.token_hex(8)
    admin.connection.prepare()
    with RedisWithoutLogins() as redis:
        env = {"STREAM_RITA_REDIS__URL": redis.url.replace("//", f"//:{password}@")}
        assert password not in complaints(admin, env, "unknown command")
