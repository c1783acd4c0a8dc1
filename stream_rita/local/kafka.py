"""One Apache Kafka node in KRaft mode, both broker and controller."""

from collections.abc import Mapping, Sequence

from stream_rita.local.install import java, kafka_jars
from stream_rita.local.server import HOST, Server
from stream_rita.local.workspace import Command

# Fixed, so that nodes given the same voters form one cluster.
CLUSTER_ID = "c3RyZWFtLXJpdGEtZGVtbw"

# Quick and small, with the path of a record left at Kafka's defaults so that benchmarks are fair.
BROKER_SETTINGS = {
    "auto.create.topics.enable": "false",
    "broker.heartbeat.interval.ms": 500,
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 1000,
    "log.cleaner.dedupe.buffer.size": 32 << 20,
    "log.index.size.max.bytes": 512 << 10,
    "log.segment.delete.delay.ms": 1000,
    "offsets.topic.num.partitions": 2,
    "offsets.topic.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "transaction.state.log.num.partitions": 2,
    "transaction.state.log.replication.factor": 1,
}

JVM_OPTIONS = [
    "-Xms128m",
    "-Xmx768m",
    "-XX:+UseSerialGC",
    # These two keep the JVM's own files inside the workspace.
    "-XX:-UsePerfData",
    "-Djava.io.tmpdir=.",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    "-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info",
]


class KafkaServer(Server):
    """`settings` are broker properties. Changes apply at the next start.

    `format_options` go to Kafka's storage tool before the first start, `--add-scram` for instance.
    """

    name = "Kafka"
    ready_line = "Kafka Server started"

    def __init__(
        self, settings: Mapping[str, object] | None = None, *, format_options: Sequence[str] = ()
    ) -> None:
        super().__init__()
        self.bootstrap = f"{HOST}:{self.port}"
        self.controller = f"{HOST}:{self.hold_port()}"
        self.format_options = format_options
        self.settings: dict[str, object] = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@{self.controller}",
            "controller.listener.names": "CONTROLLER",
            "inter.broker.listener.name": "BROKER",
            "listeners": f"BROKER://{self.bootstrap},CONTROLLER://{self.controller}",
            "listener.security.protocol.map": "BROKER:PLAINTEXT,CONTROLLER:PLAINTEXT",
            "log.dirs": "data",
            **BROKER_SETTINGS,
            **(settings or {}),
        }

    def prepare(self) -> Command:
        jvm: Command = [java(), *JVM_OPTIONS, "-cp", kafka_jars() / "*"]
        properties = self.directory / "server.properties"
        properties.write_text("".join(f"{key}={value}\n" for key, value in self.settings.items()))
        if not (self.directory / "data" / "meta.properties").exists():
            # The optimising compiler only slows down a run this short.
            tool = [*jvm, "-XX:TieredStopAtLevel=1", "kafka.tools.StorageTool", "format"]
            options: Command = ["--cluster-id", CLUSTER_ID, "--config", properties, *self.format_options]
            if self.workspace.spawn([*tool, *options]).wait():
                raise self.workspace.failure(
                    "Kafka could not format its storage. Fix the cause below and try again."
                )
        return [*jvm, "kafka.Kafka", properties]
