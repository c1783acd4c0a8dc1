"""An experiment as the commands see it: its recorded settings, its state in Redis, a way to send to it."""

from copy import copy
from functools import cached_property

from stream_rita.backends.inbox import read_batches, read_control
from stream_rita.backends.kafka import KafkaLog, Sender, prepare_topics
from stream_rita.backends.kafka.log import TOPICS
from stream_rita.backends.redis.client import connect_redis
from stream_rita.backends.redis.store import RedisStore
from stream_rita.config import Config
from stream_rita.core.errors import RitaError
from stream_rita.core.events.commands import Command
from stream_rita.core.events.timeline import Timeline, timeline_of
from stream_rita.core.formats.checkpoint import Header
from stream_rita.core.settings import Experiment


def refuse_fixed_changes(configured: Experiment, recorded: Experiment) -> None:
    if changes := configured.fixed_changes(recorded):
        raise RitaError(
            f"A fixed setting has changed: {changes}. Put it back, or give this experiment a new name."
        )


class Connection:
    """Connects to each server when it is first needed."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self._followed: tuple[Timeline, int] | None = None  # With the next offset of `.control`.

    @cached_property
    def log(self) -> KafkaLog:
        return KafkaLog(self.config)

    @cached_property
    def sender(self) -> Sender:
        return Sender(self.log.clients)

    @cached_property
    def stores(self) -> list[RedisStore]:
        client, experiment = connect_redis(self.config), self.config.experiment
        return [RedisStore(client, experiment.name, shard) for shard in range(experiment.shards)]

    def prepare(self) -> Timeline:
        """Creates missing topics, and returns where the experiment stands."""
        prepare_topics(self.log, self.config)
        return self.timeline()

    def timeline(self) -> Timeline:
        """Where the experiment stands once the workers have read all of `.control`."""
        existing = self.log.describe()
        if missing := [self.log.clients.topic(topic) for topic in TOPICS if topic not in existing]:
            raise RitaError(
                f"Kafka at {self.log.clients.servers} has no topic {missing[0]}. "
                "Check the experiment's name, or start `stream-rita worker`, which creates the topics."
            )
        if self._followed and self._followed[0].recorded:
            timeline, start = self._followed
            end = self.log.ends("control", [0])[0]
            for batch in read_batches(self.log, "control", {0: start}, {0: end}):
                for record in batch.rows():
                    timeline.accept(record)
                    self._followed = timeline, record.offset + 1
        else:
            control = read_control(self.log)
            timeline = timeline_of(control, self.config.experiment)
            self._followed = timeline, control[-1].offset + 1 if control else 0
        refuse_fixed_changes(self.config.experiment, timeline.experiment)
        return copy(timeline)

    def command(self, command: Command) -> None:
        self.sender.command(command.encode())

    def headers(self) -> list[Header | None]:
        """Each shard's last checkpoint."""
        headers = [store.inspect([])[0] for store in self.stores]
        for header in filter(None, headers):
            refuse_fixed_changes(self.config.experiment, header.state.timeline.experiment)
        return headers
