"""Makes librdkafka clients, and turns their errors into ours.

The user's settings override our defaults, but not the settings that the guarantees depend on.
"""

import difflib
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer
from confluent_kafka.admin import AdminClient

from stream_rita.backends.kafka.msk import REGION, with_iam
from stream_rita.config import Config
from stream_rita.core.errors import RitaError, Unavailable

T = TypeVar("T")

_QUIET = {"log_level": 0, "client.id": "stream-rita", "reconnect.backoff.max.ms": 1000}
_CONSUMER_DEFAULTS = {
    "fetch.queue.backoff.ms": 5,  # The default stalls a fast consumer for a second when its queue fills.
    "fetch.wait.max.ms": 200,  # A partition that was just added or resumed can wait this long too.
    "fetch.error.backoff.ms": 100,
    "queued.max.messages.kbytes": 2048,  # Small records take 25 times this much memory once unpacked.
}
_CONSUMER_NEEDS = {
    "isolation.level": "read_committed",
    "auto.offset.reset": "error",  # Any other value would silently skip records that aged out.
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "enable.partition.eof": False,
    "allow.auto.create.topics": False,
}
_PRODUCER_DEFAULTS = {"compression.type": "lz4", "linger.ms": 20, "retry.backoff.ms": 10}
_PRODUCER_NEEDS = {
    "enable.idempotence": True,
    "acks": "all",
    "partitioner": "murmur2_random",  # The same as Java's, which is how keys map to shards.
    "allow.auto.create.topics": False,
}
# librdkafka has no call that lists its settings, so the hint for a misspelt one comes from the usual ones.
_USUAL_SETTINGS = (
    "bootstrap.servers client.id compression.type linger.ms sasl.mechanism sasl.password sasl.username "
    "security.protocol session.timeout.ms ssl.ca.location ssl.certificate.location ssl.key.location " + REGION
)
_TRANSACTION_TIMEOUT = "transaction.timeout.ms"
_DENIED = {
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
    KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
}


class Denied(Unavailable):
    """Kafka's ACLs refused a request."""


def failure(error: KafkaError, doing: str) -> Unavailable:
    if error.code() in _DENIED:
        return Denied(
            f"Kafka refused while {doing}: {error.str().rstrip('.')}. "
            "`stream-rita init --print-acls` lists the rights to grant."
        )
    if error.code() == KafkaError.OFFSET_METADATA_TOO_LARGE:
        return Unavailable(
            f"Kafka refused while {doing}: a batch covers too many partitions to describe in an offset's "
            "metadata. Raise the brokers' offset.metadata.max.bytes."
        )
    return Unavailable(f"Kafka failed while {doing}: {error.str().rstrip('.')}.")


@contextmanager
def kafka_errors(doing: str) -> Iterator[None]:
    try:
        with unwrapped():
            yield
    except KafkaException as error:
        raise failure(error.args[0], doing) from None


@contextmanager
def unwrapped() -> Iterator[None]:
    """After a fatal error the driver still runs delivery callbacks, and Python wraps it in SystemErrors."""
    try:
        yield
    except SystemError as error:
        raise kafka_cause(error) from None


def kafka_cause(error: KafkaException | SystemError) -> KafkaException:
    """The driver's error, from inside any SystemErrors. One with another cause is raised again."""
    cause: BaseException | None = error
    while isinstance(cause, SystemError):
        cause = cause.__cause__
    if not isinstance(cause, KafkaException):
        raise error
    return cause


def _longest_wait_ms(settings: dict[str, str]) -> int:
    """librdkafka refuses a transaction timeout that is shorter than any of these settings."""
    timeouts = ("message.timeout.ms", "delivery.timeout.ms", "socket.timeout.ms")
    margins_ms = dict.fromkeys(timeouts, 0) | dict.fromkeys(("linger.ms", "queue.buffering.max.ms"), 1000)
    given = [key for key in margins_ms if settings.get(key, "").isdecimal()]
    return max((int(settings[key]) + margins_ms[key] for key in given), default=0)


class Clients:
    """Holds a project's name and Kafka settings, and the last connection error of any of its clients."""

    def __init__(self, config: Config) -> None:
        self.name, self.shards = config.name, config.shards
        self._settings = config.kafka_settings
        self.servers = self._settings["bootstrap.servers"]
        # The latest connection error, which says more than the timeout that follows it.
        self.trouble: list[str] = []

    def topic(self, suffix: str) -> str:
        return f"{self.name}.{suffix}"

    def admin(self) -> AdminClient:
        return self._make(AdminClient, {}, {"allow.auto.create.topics": False})

    def consumer(self, group: str, defaults: dict[str, Any] | None = None, **needs: Any) -> Consumer:
        """`needs` are librdkafka settings that the user cannot override, with underscores for dots."""
        ours = {**_CONSUMER_NEEDS, "group.id": f"{self.name}.{group}", **needs}
        return self._make(Consumer, {**_CONSUMER_DEFAULTS, **(defaults or {})}, ours)

    def producer(self, defaults: dict[str, Any] | None = None, **needs: Any) -> Producer:
        return self._make(Producer, {**_PRODUCER_DEFAULTS, **(defaults or {})}, {**_PRODUCER_NEEDS, **needs})

    def _make(
        self, kind: Callable[[dict[str, Any]], T], defaults: dict[str, Any], needs: dict[str, Any]
    ) -> T:
        trouble = self.trouble

        def note(error: KafkaError) -> None:
            if error.code() != KafkaError._ALL_BROKERS_DOWN:
                trouble[:] = [error.str()]

        settings = {**_QUIET, **defaults, **self._settings, "error_cb": note}
        settings.pop("transactional.id", None)
        if _TRANSACTION_TIMEOUT in defaults.keys() - self._settings.keys():
            settings[_TRANSACTION_TIMEOUT] = max(
                defaults[_TRANSACTION_TIMEOUT], _longest_wait_ms(self._settings)
            )
        if not self._settings.keys() & {"debug", "log_level"}:
            # Even at level 0, a fenced producer prints plain text among our JSON. Nobody reads this queue.
            settings["log.queue"] = True
        settings |= {key if callable(value) else key.replace("_", "."): value for key, value in needs.items()}
        try:
            return kind(with_iam(settings))
        except KafkaException as error:
            message = error.args[0].str()
            if unknown := re.match(r'No such configuration property: "(.*)"', message):
                nearest = difflib.get_close_matches(unknown[1], _USUAL_SETTINGS.split(), 1, cutoff=0)[0]
                message = f"{unknown[1]} is not a librdkafka setting; the nearest usual one is {nearest}"
            raise RitaError(f"The [kafka] settings are not valid: {message}.") from None
