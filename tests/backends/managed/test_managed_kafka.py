"""A real broker that behaves like a managed one: it takes only MSK's tokens, and has a policy for topics."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from aws_msk_iam_sasl_signer import MSKAuthTokenProvider

from stream_rita import Client
from stream_rita.backends.kafka import msk
from stream_rita.backends.kafka.log import KafkaLog
from stream_rita.config import config_from
from stream_rita.core.errors import RitaError, Unavailable
from stream_rita.local import KafkaServer, Servers, free_port, program
from stream_rita.local.install import JDK, kafka_jars
from stream_rita.local.server import HOST
from tests.support.servers import wait_until, write_certificates

EXPERIMENT = {"name": "hints", "arms": ["A", "B"], "measure": "mean"}


class ManagedKafka(KafkaServer):
    def __init__(self):
        super().__init__()
        ca_file, identity = write_certificates(self.directory)
        self.iam = {msk.REGION: "eu-west-1", "ssl.ca.location": str(ca_file)}
        listener = "listener.name.client.oauthbearer"
        super().prepare()  # This formats the storage, with a tool that does not have our class.
        self.settings |= {
            "listeners": f"CLIENT://{self.bootstrap},BROKER://{HOST}:{free_port()},CONTROLLER://{self.controller}",
            "listener.security.protocol.map": "CLIENT:SASL_SSL,BROKER:PLAINTEXT,CONTROLLER:PLAINTEXT",
            "sasl.enabled.mechanisms": "OAUTHBEARER",
            f"{listener}.sasl.jaas.config": (
                "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required;"
            ),
            f"{listener}.sasl.server.callback.handler.class": "Rules",
            "create.topic.policy.class.name": "Rules",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": identity,
        }

    def prepare(self):
        jars, source = kafka_jars() / "*", Path(__file__).with_name("Rules.java")
        subprocess.run(
            [program("javac", JDK), "--release", "17", "-cp", jars, "-d", self.directory, source], check=True
        )
        return [f"{jars}:{self.directory}" if word == jars else word for word in super().prepare()]

    def log_with(self, settings):
        kafka = {"bootstrap.servers": self.bootstrap, **self.iam, **settings}
        return KafkaLog(config_from({"experiment": EXPERIMENT, "kafka": kafka}), patience_s=0)


@pytest.fixture(scope="module")
def kafka():
    with ManagedKafka() as broker:
        yield broker


@pytest.fixture(autouse=True)
def made_up_credentials(monkeypatch, tmp_path):
    """The signer must find nothing of the machine's own, and must ask no other host."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "MADEUP")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "made-up")
    msk._signed_token.cache_clear()


def test_a_worker_and_a_client_sign_in_with_iam(kafka, servers, live):
    experiment = live(Servers(kafka.bootstrap, servers.redis_url), tables={"kafka": kafka.iam})
    worker = experiment.worker()
    experiment.wait_until(lambda: "Taking a shard." in worker.log)  # By then it has made the topics.
    with Client.from_config(experiment.path) as client:
        for number in range(4):
            client.record(f"u{number}", number)
    [header] = experiment.checkpointed(records=4)
    assert header.state.decisions == 4
    assert worker.stop() == 0


def test_a_client_that_nobody_polls_renews_its_token(kafka, monkeypatch):
    signed, sign = [], MSKAuthTokenProvider.generate_auth_token
    monkeypatch.setattr(MSKAuthTokenProvider, "generate_auth_token", lambda at: signed.append(at) or sign(at))
    monkeypatch.setattr(MSKAuthTokenProvider, "DEFAULT_TOKEN_EXPIRY_SECONDS", 3)
    monkeypatch.setattr(msk, "_REUSE_S", 0.5)
    log = kafka.log_with({})
    first = len(signed)
    wait_until(lambda: len(signed) > first, "the token is renewed")
    log.patience_s = 30
    assert log.describe() == {}


def test_a_token_for_another_region_is_refused_with_the_cause(kafka, monkeypatch):
    monkeypatch.setattr("stream_rita.backends.kafka.log.REQUEST_TIMEOUT_S", 1)
    log = kafka.log_with({msk.REGION: "us-east-1"})

    def says_why():
        with pytest.raises(Unavailable) as raised:
            log.describe()
        return "invalid_token" in str(raised.value)

    wait_until(says_why, "the broker's refusal is reported")


def test_missing_credentials_and_a_missing_extra_are_explained(kafka, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(Unavailable, match=r"needs AWS credentials \(none were found\)"):
        kafka.log_with({})
    monkeypatch.setitem(sys.modules, MSKAuthTokenProvider.__name__, None)
    with pytest.raises(RitaError, match=r'pip install "\.\[msk\]"'):
        kafka.log_with({})


def test_a_create_that_policy_refuses_stops_the_worker_with_the_rule(kafka, servers, live):
    tables = {"kafka": kafka.iam, "topics": {"partitions": 12}}
    experiment = live(Servers(kafka.bootstrap, servers.redis_url), tables=tables)
    worker = experiment.worker()
    assert worker.process.wait(90) == 1
    refusal = worker.log.partition("Error: ")[2]
    assert f"{experiment.name}.outcomes: Topics may have at most 8 partitions" in refusal
    assert refusal.count("kafka-topics.sh") == 2  # The decisions are refused too, and the rest were made.
