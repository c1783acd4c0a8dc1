"""The Python client, which reads arms from Redis and sends events to Kafka."""

import math
import os
import threading
from collections.abc import Iterable, Mapping
from datetime import datetime
from numbers import Real
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec
import numpy as np

from stream_rita.backends.checking import EventCheck, doubt_about
from stream_rita.backends.kafka import Clients
from stream_rita.backends.kafka.outbox import Outbox, logger
from stream_rita.backends.redis.lookups import Lookups
from stream_rita.config import Config, load_config
from stream_rita.core.errors import RitaError, Unavailable
from stream_rita.core.events.decoding import problems_of
from stream_rita.core.events.fields import individual_of
from stream_rita.core.state.lookup import Arm

Individual = TypeVar("Individual", bound=str | int)
Attributes = Mapping[str, str | float | bool | None]

_LONGEST_TIMEOUT_S = 1e6  # About 12 days. librdkafka holds a timeout as milliseconds in 32 bits.


class Client:
    """An app's connections to one project. Make one and share it: it is safe across threads and forks.

    Every method raises `Unavailable` when trying again may work, and `RitaError` when it will not.
    """

    def __init__(self, config: Config, lookup_timeout_s: float, send_timeout_s: float) -> None:
        """Use `from_config`."""
        self._config, self._send_timeout_s = config, _timeout(send_timeout_s)
        self._lookups = Lookups(config, _timeout(lookup_timeout_s))
        self._check = EventCheck(config, self._lookups)
        # All three are by process id, because a forked child needs its own.
        self._outboxes: dict[int, Outbox] = {}
        self._locks: dict[int, threading.Lock] = {}
        self._unraised: dict[int, Unavailable] = {}  # The failure of a replaced outbox, for the next flush.

    @classmethod
    def from_config(
        cls, path: str | Path, *, lookup_timeout_s: float = 1.0, send_timeout_s: float = 10.0
    ) -> Self:
        """Reads the project's TOML file and the environment. Each server is reached on first use."""
        return cls(load_config(path), lookup_timeout_s, send_timeout_s)

    def arm(
        self, individual: str | int, experiment: str | None = None, *, attributes: Attributes | None = None
    ) -> Arm:
        """The individual's current arm. For a newcomer, it is the arm that they will enter on.

        Without `experiment`, it is the one with the project's name. `attributes` decide who is eligible,
        and with `context` a newcomer's arm.
        """
        name = individual_of(individual)
        return self._lookups.arms([name], [_named(experiment)], [_context(attributes)])[0][0]

    def all_arms(self, individual: str | int, *, attributes: Attributes | None = None) -> dict[str, Arm]:
        """The individual's arm in every experiment, by the experiment's name, in one round trip."""
        return self._lookups.all_arms(individual_of(individual), _context(attributes))

    def arms(
        self,
        individuals: Iterable[Individual],
        experiment: str | None = None,
        *,
        attributes: Mapping[Individual, Attributes] | None = None,
    ) -> dict[Individual, Arm]:
        """The arms of many individuals, in a few round trips. The keys are the individuals as given."""
        if isinstance(individuals, str | bytes) or not isinstance(individuals, Iterable):
            raise RitaError("`arms` takes a list of individuals. For one, use `arm`.")
        keys, given = list(individuals), attributes or {}
        if not (isinstance(given, Mapping) and all(isinstance(each, Mapping) for each in given.values())):
            raise RitaError('`arms` takes attributes by individual, such as {"u1": {"course": "fr"}}.')
        names = list(map(individual_of, keys))
        contexts = [_context(given[key]) if key in given else None for key in keys]
        return dict(zip(keys, self._lookups.arms(names, [_named(experiment)], contexts)[0], strict=True))

    def expose(
        self,
        individual: str | int,
        arms: Mapping[str, str],
        *,
        attributes: Attributes | None = None,
        wait: bool = True,
    ) -> None:
        """Says which arms the app has delivered, by experiment, and so enters the individual in them.

        An `Arm` without a probability came from outside its experiment, and is left out.
        """
        given = _table("arms", arms) or {}
        inside = {name: arm for name, arm in given.items() if getattr(arm, "probability", arm) is not None}
        if inside:
            self._send(
                individual, wait, type="enroll", arms=inside, attributes=_table("attributes", attributes)
            )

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
        """Sends an outcome of the metric `value`, and returns once Kafka holds it.

        `arm` is what the app delivered. An `id` makes it safe to send again after an error. With
        `wait=False` the outcome is only queued: a failure is then logged, and raised by `flush` or `close`.
        """
        if value is None or _is_nan_or_infinite(value):
            raise RitaError(f"Nothing was sent: `value` is {value}; send a finite number.")
        self._send(individual, wait, value=value, arm=arm, time=time, id=id)

    def record_values(
        self,
        individual: str | int,
        values: Mapping[str, float],
        *,
        arms: Mapping[str, str] | None = None,
        attributes: Attributes | None = None,
        time: datetime | float | str | None = None,
        id: str | int | None = None,
        wait: bool = True,
    ) -> None:
        """As `record`, with values for several metrics and arms for several experiments."""
        tables = {"values": values, "arms": arms, "attributes": attributes}
        fields = {name: _table(name, given) for name, given in tables.items()}
        for metric, value in (fields["values"] or {}).items():
            if _is_nan_or_infinite(value):
                raise RitaError(f"Nothing was sent: `values.{metric}` is {value}; send a finite number.")
        self._send(individual, wait, **fields, time=time, id=id)

    def enroll(
        self,
        individual: str | int,
        attributes: Attributes | None = None,
        *,
        wait: bool = True,
    ) -> None:
        """Enrols someone before their first outcome, or again after `forget`."""
        self._send(individual, wait, type="enroll", attributes=_table("attributes", attributes))

    def forget(self, individual: str | int) -> None:
        """Removes them from every experiment, and drops their later outcomes."""
        self._send(individual, True, type="forget")

    def flush(self) -> None:
        """Returns once Kafka holds everything queued. Raises if any failed since the last flush."""
        self._flush(self._outboxes.get(os.getpid()))

    def close(self) -> None:
        """Flushes, and closes the Kafka connection. Using the client again opens a new one."""
        self._flush(self._outboxes.pop(os.getpid(), None))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _send(self, individual: str | int, wait: bool, **fields: Any) -> None:
        name = individual_of(individual)
        event = {"individual": name}
        for key, value in fields.items():
            if value is not None:
                event[key] = value
        payload = _encoded(event)
        events = self._check.decode([payload])
        if events.problems or events.bad_entries:
            if doubt := doubt_about(events):
                events = self._check.decode_afresh([payload], doubt)
            if problems := problems_of(events):
                raise RitaError(f"Nothing was sent: {problems[0].detail}.")
        self._outbox().send(name, payload, wait)

    def _flush(self, outbox: Outbox | None) -> None:
        if outbox:
            outbox.flush()
        if error := self._unraised.pop(os.getpid(), None):
            raise error

    def _outbox(self) -> Outbox:
        process = os.getpid()
        if (outbox := self._outboxes.get(process)) and not outbox.broken:
            return outbox
        # Without the lock, threads that start together would each make a producer.
        with self._locks.setdefault(process, threading.Lock()):
            earlier = outbox = self._outboxes.get(process)
            if outbox is None or outbox.broken:
                outbox = self._outboxes[process] = Outbox(Clients(self._config), self._send_timeout_s)
        if earlier and earlier is not outbox:
            try:
                earlier.flush()  # Outside the lock, so that it holds up no other thread.
            except Unavailable as error:
                logger.error("%s", error)
                self._unraised[process] = error.with_traceback(None)
        return outbox


def _timeout(seconds: float) -> float:
    if not (isinstance(seconds, Real) and seconds > 0):
        raise RitaError("A timeout is a number of seconds above 0.")
    return float(min(seconds, _LONGEST_TIMEOUT_S))


def _is_nan_or_infinite(value: object) -> bool:
    """JSON would encode such a value as null, which the worker reads as no value."""
    return isinstance(value, (float, np.floating)) and not math.isfinite(value)


def _named(experiment: str | None) -> str | None:
    if not isinstance(experiment, str | None):
        raise RitaError("`experiment` is an experiment's name.")
    return experiment


def _context(attributes: Attributes | None) -> Attributes | None:
    """Passes the attributes through JSON, so that a lookup compares the same values as the worker will."""
    table = _table("attributes", attributes)
    return table and msgspec.json.decode(_encoded(table))


def _table(name: str, given: Mapping[str, Any] | None) -> dict[str, Any] | None:
    if given is not None and not hasattr(given, "keys"):
        raise RitaError(f"`{name}` is a dict by name, not a {type(given).__name__}.")
    return None if given is None else dict(given) or None


def _encoded(fields: dict[str, Any]) -> bytes:
    try:
        return _encode(fields)
    except (TypeError, ValueError) as error:
        raise RitaError(f"Nothing was sent: {error}.") from None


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
    raise TypeError(f"a value of type {type(value).__name__} is neither text nor a number")


_encode = msgspec.json.Encoder(enc_hook=_plain).encode
