"""A project as the commands see it: its recorded settings, its state in Redis, and a way to send to it."""

from functools import cached_property

from stream_rita.backends.control import ControlFollower
from stream_rita.backends.kafka import KafkaLog, Sender
from stream_rita.backends.kafka.log import TOPICS
from stream_rita.backends.kafka.topics import Topics
from stream_rita.backends.ports import Listing
from stream_rita.backends.redis.client import connect_redis
from stream_rita.backends.redis.store import RedisStore
from stream_rita.backends.topic_ids import same_topic
from stream_rita.config import Config
from stream_rita.core.errors import RitaError, Unavailable
from stream_rita.core.events.commands import Command, Settings
from stream_rita.core.events.timeline import Timeline
from stream_rita.core.formats.directory import Directory
from stream_rita.core.formats.header import Header
from stream_rita.core.formats.packing import pack
from stream_rita.core.project import Project


def refuse_fixed_changes(config: Config, recorded: Project) -> None:
    if changes := config.settings.project.fixed_changes(recorded):
        raise RitaError(f"A fixed setting has changed: {changes}. Put it back, or use a new name.")


def _is_directed(store: RedisStore, control_id: str, offset: int) -> bool:
    held = store.directed_to()
    return held is not None and same_topic(held[0], control_id) and held[1] == offset


class Connection:
    """Connects to each server when it is first needed."""

    def __init__(self, config: Config) -> None:
        self.config = config

    @cached_property
    def log(self) -> KafkaLog:
        return KafkaLog(self.config)

    @cached_property
    def sender(self) -> Sender:
        return Sender(self.log.clients)

    @cached_property
    def stores(self) -> list[RedisStore]:
        client = connect_redis(self.config)
        return [RedisStore(client, self.config.name, shard) for shard in range(self.config.shards)]

    @cached_property
    def topics(self) -> Topics:
        return Topics(self.log, self.config)

    @cached_property
    def _control(self) -> ControlFollower:
        return ControlFollower(self.log, self.config.settings, lambda: self.stores[0].inspect([])[0])

    def prepare(self, watched: bool = False) -> Timeline:
        """Creates missing topics, mends their settings, and returns where the project stands.

        A compacted topic may have lost records, so it is refused unless it was `watched` until just now.
        """
        self.topics.create_missing()
        found, timeline = self.topics.settings(), self.timeline()
        if not watched:
            self.topics.refuse_compacted(found)
        self.topics.mend(found, timeline.recorded)
        return timeline

    def timeline(self) -> Timeline:
        """Where the project stands once the workers have read all of `.control`."""
        existing = self.log.describe()
        if missing := [self.log.clients.topic(topic) for topic in TOPICS if topic not in existing]:
            raise Unavailable(  # A worker then starts over, and makes the topic again.
                f"Kafka at {self.log.clients.servers} has no topic {missing[0]}. "
                "Check the project's name, or start `stream-rita worker`, which creates the topics."
            )
        timeline = self._control.catch_up()
        refuse_fixed_changes(self.config, timeline.project)
        return timeline

    def recorded(self) -> Settings | None:
        """The latest settings on `.control`, without the checks of `timeline`."""
        return self._control.catch_up().recorded

    def command(self, command: Command) -> None:
        self.sender.command(command.encode())

    def direct_lookups(self) -> None:
        """Gives every shard's lookups the project as it stands at the end of `.control`."""
        timeline = self._control.catch_up()
        place = self._control.topic_id, self._control.offset
        if timeline.recorded and (
            behind := [store for store in self.stores if not _is_directed(store, *place)]
        ):
            listing = Listing(*place, pack(Directory.of(timeline)))
            for store in behind:
                store.direct(listing)

    def headers(self) -> list[Header | None]:
        """Each shard's last checkpoint."""
        headers = [store.inspect([])[0] for store in self.stores]
        for header in filter(None, headers):
            refuse_fixed_changes(self.config, header.state.timeline.project)
        return headers
