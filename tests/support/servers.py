"""Private servers for tests of faults and security. Each is a context manager that leaves nothing behind."""

import secrets
import time
from contextlib import contextmanager
from typing import NamedTuple
from urllib.parse import urlencode

import trustme
from confluent_kafka.admin import (
    AdminClient,
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialUpsertion,
)
from cryptography.hazmat.primitives import serialization
from redis import Redis

from stream_rita.local import KafkaServer, RedisServer, free_port, running
from stream_rita.local.server import HOST

CLUSTER_SLOTS = 16384


def wait_until(condition, what, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.05)


class BriefKafka(KafkaServer):
    """A broker for a short run under light load, which Java's optimising compiler would only slow down."""

    def prepare(self):
        java, *arguments = super().prepare()
        return [java, "-XX:TieredStopAtLevel=1", *arguments]


class KafkaCluster(NamedTuple):
    bootstrap: str
    brokers: list[KafkaServer]  # Each has node.id equal to its index.


@contextmanager
def kafka_cluster(settings=None):
    """Three brokers with replication 3 and min ISR 2. Any one may be down: `kill()` it, then `start()` it."""
    brokers = [BriefKafka() for _ in range(3)]
    voters = ",".join(f"{node}@{broker.controller}" for node, broker in enumerate(brokers))
    for node, broker in enumerate(brokers):
        broker.settings |= {
            "node.id": node,
            "controller.quorum.voters": voters,
            "default.replication.factor": 3,
            "min.insync.replicas": 2,
            "offsets.topic.replication.factor": 3,
            "transaction.state.log.replication.factor": 3,
            "transaction.state.log.min.isr": 2,
            **(settings or {}),
        }
    with running(*brokers):
        bootstrap = ",".join(broker.bootstrap for broker in brokers)
        admin = AdminClient({"bootstrap.servers": bootstrap, "log_level": 0})
        wait_until(lambda: len(admin.list_topics(timeout=30).brokers) == 3, "all brokers have joined")
        yield KafkaCluster(bootstrap, brokers)


class SecureKafka(BriefKafka):
    """A Kafka whose `bootstrap` takes only SASL_SSL with SCRAM, and denies whatever no ACL allows.

    Its log says which ACL allowed each request.
    """

    def __init__(self, settings=None):
        self.passwords = {"admin": secrets.token_hex()}
        credential = f"SCRAM-SHA-512=[name=admin,password={self.passwords['admin']}]"
        super().__init__(format_options=["--add-scram", credential])
        self.ca_file, identity = write_certificates(self.directory)
        self.settings |= {
            "listeners": f"CLIENT://{self.bootstrap},BROKER://{HOST}:{free_port()},CONTROLLER://{self.controller}",
            "listener.security.protocol.map": "CLIENT:SASL_SSL,BROKER:PLAINTEXT,CONTROLLER:PLAINTEXT",
            "sasl.enabled.mechanisms": "SCRAM-SHA-512",
            "listener.name.client.scram-sha-512.sasl.jaas.config": (
                "org.apache.kafka.common.security.scram.ScramLoginModule required;"
            ),
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": identity,
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            # The node talks to itself as ANONYMOUS, on listeners that clients are not told about.
            "super.users": "User:admin;User:ANONYMOUS",
            **(settings or {}),
        }

    def prepare(self):
        java, *arguments = super().prepare()
        return [java, "-Dorg.slf4j.simpleLogger.log.kafka.authorizer.logger=debug", *arguments]

    def client_settings(self, user="admin"):
        """The librdkafka settings that log in as `user`."""
        return {
            "bootstrap.servers": self.bootstrap,
            "security.protocol": "SASL_SSL",
            "ssl.ca.location": str(self.ca_file),
            "sasl.mechanism": "SCRAM-SHA-512",
            "sasl.username": user,
            "sasl.password": self.passwords[user],
        }

    def add_user(self, user, password=None):
        """Create a user with no ACLs, and return their client settings."""
        self.passwords[user] = password or secrets.token_hex()
        mechanism = ScramCredentialInfo(ScramMechanism.SCRAM_SHA_512, iterations=4096)
        upsertion = UserScramCredentialUpsertion(user, mechanism, self.passwords[user].encode())
        admin = AdminClient(self.client_settings())
        admin.alter_user_scram_credentials([upsertion])[user].result()
        wait_until(lambda: user in admin.describe_user_scram_credentials().result(), f"Kafka knows {user}")
        return self.client_settings(user)


class SecureRedis(RedisServer):
    """A Redis that takes only TLS and a password. Its `url` carries the password and the authority's file."""

    def __init__(self, settings=None):
        super().__init__()
        self.password = secrets.token_hex()
        self.ca_file, identity = write_certificates(self.directory)
        self.url = (
            f"rediss://:{self.password}@{HOST}:{self.port}/0?{urlencode({'ssl_ca_certs': self.ca_file})}"
        )
        self.settings |= {
            "port": 0,
            "tls-port": self.port,
            "tls-cert-file": identity,
            "tls-key-file": identity,
            "tls-auth-clients": "no",
            "requirepass": self.password,
            **(settings or {}),
        }


def write_certificates(directory):
    """Return two PEM files: a new authority's certificate, and a loopback server's key and certificate."""
    ca_file, identity = directory / "ca.pem", directory / "server.pem"
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca_file)
    leaf = authority.issue_cert(HOST, "localhost")
    # Kafka reads only PKCS #8, which trustme does not write.
    key = serialization.load_pem_private_key(leaf.private_key_pem.bytes(), password=None).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    identity.write_bytes(key + leaf.cert_chain_pems[0].bytes())
    return ca_file, identity


class RedisCluster(NamedTuple):
    url: str
    nodes: list[RedisServer]

    def wait_until_ok(self):
        """A node refuses keys for a moment after it starts."""
        wait_until(
            lambda: all("cluster_state:ok" in send(node, "CLUSTER", "INFO") for node in self.nodes),
            "the cluster is ok",
        )


@contextmanager
def redis_cluster(settings=None):
    """Three primaries with a third of the slots each. A node that restarts keeps its slots, not its keys."""
    nodes = [
        RedisServer({"cluster-enabled": "yes", "cluster-port": free_port(), **(settings or {})})
        for _ in range(3)
    ]
    with running(*nodes):
        for index, node in enumerate(nodes):
            first, end = CLUSTER_SLOTS * index // 3, CLUSTER_SLOTS * (index + 1) // 3
            send(node, "CLUSTER", "ADDSLOTSRANGE", first, end - 1)
            send(node, "CLUSTER", "SET-CONFIG-EPOCH", index + 1)
            for other in nodes[:index]:
                send(node, "CLUSTER", "MEET", HOST, other.port, other.settings["cluster-port"])
        cluster = RedisCluster(nodes[0].url, nodes)
        cluster.wait_until_ok()
        yield cluster


def back_up(redis):
    """Return a dump of a running Redis."""
    send(redis, "SAVE")
    return take_dump(redis)


def restore(redis, backup):
    """Crash Redis and start it again from what `back_up` returned."""
    redis.kill()
    (redis.directory / "dump.rdb").write_bytes(backup)
    redis.start()
    take_dump(redis)


def take_dump(redis):
    """Left in place, the dump would be loaded by a later restart that is meant to come up empty."""
    dump = redis.directory / "dump.rdb"
    content = dump.read_bytes()
    dump.unlink()
    return content


def send(redis, *command):
    with Redis.from_url(redis.url, decode_responses=True) as client:
        return client.execute_command(*command)
