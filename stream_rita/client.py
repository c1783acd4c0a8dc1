"""The Python client, which reads arms from Redis and sends events to Kafka."""

import os
import threading
from collections.abc import Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec
import numpy as np

from stream_rita.backends.kafka import Clients
from stream_rita.backends.kafka.outbox import Outbox
from stream_rita.backends.redis.lookups import Lookups, Question, arms_in
from stream_rita.config import Config, load_config
from stream_rita.core.errors import RitaError
from stream_rita.core.events.decoding import decode_events, problems_of
from stream_rita.core.events.fields import individual_of
from stream_rita.core.state.lookup import Arm

Individual = TypeVar("Individual", bound=str | int)


class Client:
    """An app's connections to one experiment. Make one and share it: it is safe across threads and forks.

    Every method raises `Unavailable` when trying again may work, and `RitaError` when it will not.
    """

    def __init__(self, config: Config, lookup_timeout_s: float, send_timeout_s: float) -> None:
        """Use `from_config`."""
        if not (lookup_timeout_s > 0 and send_timeout_s > 0):
            raise RitaError("A timeout is a number of seconds above 0.")
        self._config, self._send_timeout_s = config, send_timeout_s
        self._lookups = Lookups(config, lookup_timeout_s)
        # By process id, because a forked child needs its own.
        self._outboxes: dict[int, Outbox] = {}
        self._locks: dict[int, threading.Lock] = {}

    @classmethod
    def from_config(
        cls, path: str | Path, *, lookup_timeout_s: float = 1.0, send_timeout_s: float = 10.0
    ) -> Self:
        """Reads the experiment's TOML file and the environment. Each server is reached on first use."""
        return cls(load_config(path), lookup_timeout_s, send_timeout_s)

    def arm(self, individual: str | int) -> Arm:
        """The individual's current arm. For a newcomer, it is the arm that they will be enrolled on."""
        name = individual_of(individual)
        return self.arms([name])[name]

    def arms(self, individuals: Iterable[Individual]) -> dict[Individual, Arm]:
        """The arms of many individuals, in a few round trips. The keys are the individuals as given."""
        if isinstance(individuals, str | bytes):
            raise RitaError("`arms` takes a list of individuals. For one, use `arm`.")
        names = {individual: individual_of(individual) for individual in individuals}
        answers = self._lookups.answer(list(map(Question, names.values())))
        return {
            individual: arm
            for individual, answer in zip(names, answers, strict=True)
            for arm in arms_in(answer).values()
        }

    def record(
        self,
        individual: str | int,
        value: float,
        *,
        arm: str | None = None,
        time: datetime | float | str | None = None,
        id: str | int | None = None,
        wait: bool = True,
    ) -> None:
        """Sends an outcome, and returns once Kafka holds it.

        `arm` is what the app delivered. An `id` makes it safe to send again after an error. With
        `wait=False` the outcome is only queued: a failure is then logged, and raised by `flush` or `close`.
        """
        self._send(individual, wait, value=value, arm=arm, time=time, id=id)

    def enroll(
        self,
        individual: str | int,
        attributes: Mapping[str, str | float | bool | None] | None = None,
        *,
        wait: bool = True,
    ) -> None:
        """Enrols someone before their first outcome, or again after `forget`."""
        self._send(individual, wait, type="enroll", attributes=dict(attributes) if attributes else None)

    def forget(self, individual: str | int) -> None:
        """Removes their state, and drops their later outcomes."""
        self._send(individual, True, type="forget")

    def flush(self) -> None:
        """Returns once Kafka holds everything queued. Raises if any failed since the last flush."""
        if outbox := self._outboxes.get(os.getpid()):
            outbox.flush()

    def close(self) -> None:
        """Flushes, and closes the Kafka connection. Using the client again opens a new one."""
        if outbox := self._outboxes.pop(os.getpid(), None):
            outbox.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _send(self, individual: str | int, wait: bool, **fields: Any) -> None:
        name = individual_of(individual)
        event = {"individual": name} | {key: value for key, value in fields.items() if value is not None}
        try:
            payload = _encode(event)
        except (TypeError, ValueError) as error:
            raise RitaError(f"Nothing was sent: {error}.") from None
        if problems := problems_of(decode_events([payload], np.zeros(1, np.int64), self._config.vocabulary)):
            raise RitaError(f"Nothing was sent: {problems[0].detail}.")
        self._outbox().send(name, payload, wait)

    def _outbox(self) -> Outbox:
        process = os.getpid()
        # Without the lock, threads that start together would each make a producer.
        with self._locks.setdefault(process, threading.Lock()):
            earlier = outbox = self._outboxes.get(process)
            if outbox is None or outbox.broken:
                outbox = self._outboxes[process] = Outbox(Clients(self._config), self._send_timeout_s)
        del earlier  # Dropping a broken outbox flushes it, which must not hold up the other threads.
        return outbox


def _plain(value: Any) -> Any:
    """Converts the common types that msgspec cannot encode."""
    if isinstance(value, np.floating):
        return float(value)
    if isinstance(value, np.integer | np.bool_):  # Not a datetime64, whose item can be in nanoseconds.
        return value.item()
    if isinstance(value, datetime):  # A subclass, such as pandas' or pendulum's.
        return value.isoformat()
    if isinstance(value, str):  # Such as an Arm.
        return str.__str__(value)
    raise TypeError(f"a {type(value).__name__} is neither text nor a number")


_encode = msgspec.json.Encoder(enc_hook=_plain).encode
