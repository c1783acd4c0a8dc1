"""The app's own topic, which the relay only ever reads."""

from stream_rita.backends.kafka.log import TOPICS, KafkaLog
from stream_rita.backends.kafka.topic_definitions import BOOKMARKS
from stream_rita.backends.ports import TopicInfo
from stream_rita.config import Config
from stream_rita.core.errors import RitaError
from stream_rita.core.mapping.source import Source


def source_of(config: Config) -> Source:
    """The file's mapping, which may differ from the recorded one."""
    if config.settings.source is None:
        raise RitaError(
            "The config has no [source] table. Add one, such as:\n"
            '  [source]\n  topic = "events"\n  fields = { individual = "userId", value = "result.correct" }'
        )
    return config.settings.source


def describe_source(log: KafkaLog, topic: str, if_missing: type[RitaError] = RitaError) -> TopicInfo:
    if topic in map(log.clients.topic, (*TOPICS, BOOKMARKS)):
        raise RitaError(f"source.topic is {topic}, one of the project's own. Name the app's topic.")
    if not (found := log.describe_named([topic]).get(topic)):
        raise if_missing(f"Kafka at {log.clients.servers} has no topic {topic}. Check source.topic.")
    return found
