"""Sends an app's events to Kafka, for the Python client and for `serve`."""

import ctypes
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.util import Finalize

from confluent_kafka import KafkaError, KafkaException, Message, Producer

from stream_rita.backends.kafka.clients import Clients, Denied, failure, kafka_cause, kafka_errors, unwrapped
from stream_rita.backends.kafka.producing import warm_up
from stream_rita.core.errors import Unavailable

_POLL_S = 0.002  # Short, because another thread's poll may deliver our report without waking this one.
_GRACE_S = 5.0  # librdkafka looks for timed-out records once a second.
_Done = Callable[[Unavailable | None], None]

logger = logging.getLogger("stream_rita")


class _Queue:
    """Holds the producer, and counts the failures of records that no caller waited for.

    It is separate from `Outbox` so that it can still be flushed after that is garbage collected.
    """

    def __init__(self, clients: Clients, timeout_s: float) -> None:
        self.clients, self.timeout_s, self.topic = clients, timeout_s, clients.topic("outcomes")
        self._counting = threading.Lock()
        self._last_error = KafkaError(KafkaError._MSG_TIMED_OUT)
        self._unlogged, self._unraised = deque[KafkaError](), 0
        self.broken = False
        defaults = {"linger.ms": 1, "message.timeout.ms": max(2, int(timeout_s * 1000))}
        self.producer: Producer = clients.producer(defaults, delivery_report_only_error=False)

    def note_delivery(self, error: KafkaError | None, _: Message) -> None:
        """It must take no lock: after a fatal error its first call raises, and would leave the lock held."""
        if error:
            self._unlogged.append(error)

    def log_failures(self) -> None:
        if self._unlogged and (count := self._count_failures()):  # The first check saves taking a lock.
            logger.error("%s", self.explain(self._last_error, count))

    def flush(self) -> Unavailable | None:
        try:
            with unwrapped():
                waiting = self.producer.flush(self.timeout_s + _GRACE_S)
        except KafkaException as fatal:  # Whatever is still queued will fail.
            self.broken, self._last_error, waiting = True, fatal.args[0], len(self.producer)
            with suppress(KafkaException), unwrapped():
                waiting = self.producer.flush(_GRACE_S)
        self._count_failures()
        with self._counting:
            count, self._unraised = self._unraised + waiting, 0
        return self.explain(self._last_error, count) if count else None

    def _count_failures(self) -> int:
        with self._counting:
            for _ in range(count := len(self._unlogged)):
                self._last_error = self._unlogged.popleft()
            self._unraised += count
        return count

    def explain(self, error: KafkaError, count: int = 1) -> Unavailable:
        what = "an outcome" if count == 1 else f"{count} outcomes"
        cause = failure(error, f"writing {what} to {self.topic}")
        if isinstance(cause, Denied):
            return cause
        return Unavailable(
            f"{cause} Check that the brokers at {self.clients.servers} are up, and that a worker has created "
            f"the topic. {''.join(self.clients.trouble)}".strip()
        )

    def close(self) -> None:
        if error := self.flush():
            logger.error("%s", error)
        self.producer.purge(blocking=False)
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(self.producer))  # The reference that `Outbox` added.


class Outbox:
    """Holds the queue of one process, and must not be used in a forked child.

    When it is garbage collected or the process exits, it flushes the queue and logs any failure.
    """

    def __init__(self, clients: Clients, timeout_s: float) -> None:
        self._queue = queue = _Queue(clients, timeout_s)
        self._topic_found = False
        self._unanswered: dict[_Done, list[KafkaError]] = {}  # With the errors of its records so far.
        self._reported: list[_Done] = []  # Those of which every record has its report.
        # This extra reference is not for speed. It keeps a forked child from ever freeing the producer, even
        # at exit. Freeing it joins librdkafka's threads, which the child lacks, and hangs for good if one of
        # the child's own threads has reused the handle. tests/test_client.py hangs without it.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(queue.producer))
        # Unlike atexit, this runs in a multiprocessing child too, and only in the process that registered it.
        Finalize(self, queue.close, exitpriority=0)

    @property
    def broken(self) -> bool:
        """After a fatal error or a missing topic, the caller must make a new outbox."""
        return self._queue.broken

    def send(self, key: str, value: bytes, wait: bool) -> None:
        """Raises if this record fails. Failures of earlier records are logged, and raised by `flush`."""
        if not self._topic_found:
            self._find_topic()
        queue = self._queue
        reports: list[KafkaError | None] = []
        on_delivery = (lambda error, _: reports.append(error)) if wait else queue.note_delivery
        deadline, queued = time.monotonic() + queue.timeout_s + _GRACE_S, False
        try:
            while not (queued and (reports or not wait)):
                if time.monotonic() > deadline:
                    raise queue.explain(KafkaError(KafkaError._MSG_TIMED_OUT))
                try:
                    if not queued:
                        queue.producer.produce(queue.topic, value, key, on_delivery=on_delivery)
                        queued = True
                except BufferError:
                    pass  # Polling makes room.
                queue.producer.poll(0 if queued and not wait else _POLL_S)
        except (KafkaException, SystemError) as error:
            # As `unwrapped` does, without its cost for each event.
            cause, queue.broken = kafka_cause(error), True
            raise queue.explain(cause.args[0]) from None
        finally:
            queue.log_failures()
        if reports and reports[0]:
            raise queue.explain(reports[0])

    def start_sending(self, keys: list[str], values: list[bytes], done: _Done) -> None:
        """Queues some records without blocking.

        A later `poll` calls `done` once Kafka has answered for all.
        """
        queue, reported, left, errors = self._queue, self._reported, len(keys), list[KafkaError]()

        def on_delivery(error: KafkaError | None, _: Message) -> None:
            nonlocal left
            left -= 1
            if error:
                errors.append(error)
            if not left:
                reported.append(done)

        try:
            for key, value in zip(keys, values, strict=True):
                queue.producer.produce(queue.topic, value, key, on_delivery=on_delivery)
        except BufferError:
            raise queue.explain(KafkaError(KafkaError._QUEUE_FULL), len(keys)) from None
        except KafkaException as error:  # If it is fatal, `poll` hears of it too.
            raise queue.explain(error.args[0], len(keys)) from None
        self._unanswered[done] = errors

    def poll(self) -> None:
        """Takes Kafka's answers so far, without blocking."""
        try:
            with kafka_errors("writing"):
                self._queue.producer.poll(0)
        except Unavailable as fatal:
            self._queue.broken = True
            logger.error("%s", fatal)
            while self._unanswered:  # A fatal error can cut their callbacks short.
                self._unanswered.popitem()[0](fatal)
        for done in self._reported:
            if (errors := self._unanswered.pop(done, None)) is not None:
                done(self._queue.explain(errors[0], len(errors)) if errors else None)
        self._reported.clear()

    def flush(self) -> None:
        if error := self._queue.flush():
            raise error

    def _find_topic(self) -> None:
        """Without this, a missing topic would show only as a timeout."""
        queue = self._queue
        try:
            error = warm_up(queue.producer, queue.topic, queue.timeout_s)
        except KafkaException as unanswered:
            queue.producer.poll(0)
            error = unanswered.args[0]
        if error:
            queue.broken = True
            raise queue.explain(error)
        self._topic_found = True
