"""`POST /v1/events`: writes events to `.outcomes` for back ends that have no Kafka client."""

import asyncio
import codecs
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import msgspec
import structlog
from aiohttp import web

from stream_rita.backends.checking import EventCheck, doubt_about
from stream_rita.backends.kafka import Clients
from stream_rita.backends.kafka.outbox import Outbox
from stream_rita.backends.redis.lookups import Lookups
from stream_rita.config import Config
from stream_rita.core.errors import RitaError, Unavailable
from stream_rita.core.events.fields import Problem
from stream_rita.serve.requests import RequestError, authorise, body_of, json_answer, request_error_of

PATH = "/v1/events"
BODY_LIMIT_BYTES, MOST_EVENTS = 200_000, 1_000  # In one request.
MOST_WAITING_BYTES, MOST_WAITING_EVENTS = 32 * 1024 * 1024, 50_000  # In all unanswered requests.
SEND_TIMEOUT_S = 5.0
REFRESH_EVERY_S = 2.0  # Longer than a call to Redis may take.
_GRACE_S = 2.0  # librdkafka looks for timed-out records once a second.
_BUSY_POLL_S, _IDLE_POLL_S = 0.002, 1.0
_SHORTER = "Send shorter lists."
_decode_list = msgspec.json.Decoder(list[msgspec.Raw]).decode

logger = structlog.get_logger()


async def refuse_events(_: web.Request) -> web.Response:
    details = "This service takes no events. To let it, set STREAM_RITA_SERVE__EVENTS_TOKEN."
    return RequestError(HTTPStatus.NOT_FOUND, "GENERAL", details).response()


class EventIntake:
    """Holds the producer, and the size of the requests that wait for it.

    Kafka is polled from the event loop and never waited for, so lookups go on whatever it does.
    """

    def __init__(self, config: Config, lookups: Lookups) -> None:
        self._token, self._check = config.serve.events_token, EventCheck(config, lookups)
        self._clients = Clients(config)
        self._outbox = Outbox(self._clients, SEND_TIMEOUT_S)
        self._waiting_events = self._waiting_bytes = 0
        self._busy, self._failing = asyncio.Event(), False
        self._refresh_at_s = 0.0

    async def take(self, request: web.Request) -> web.Response:
        try:
            authorise(request, self._token)
            body = await body_of(request, BODY_LIMIT_BYTES, "GENERAL", _SHORTER)
            payloads = _events_in(body)
            if (
                self._waiting_events + len(payloads) > MOST_WAITING_EVENTS
                or self._waiting_bytes + len(body) > MOST_WAITING_BYTES
            ):
                details = "Nothing was sent: too many events are waiting for Kafka. Send these again shortly."
                raise RequestError(HTTPStatus.TOO_MANY_REQUESTS, "GENERAL", details)
        except RequestError as error:
            return error.response()
        self._waiting_events += len(payloads)
        self._waiting_bytes += len(body)
        try:
            return await self._answer(payloads)
        except RitaError as error:
            return request_error_of(error).response()
        finally:
            self._waiting_events -= len(payloads)
            self._waiting_bytes -= len(body)

    async def keep_polling(self, _: web.Application) -> AsyncIterator[None]:
        """Polls Kafka until the last request is answered. It has the shape of an aiohttp `cleanup_ctx`."""
        polling = asyncio.create_task(self._poll())
        yield
        polling.cancel()

    async def _answer(self, payloads: list[bytes]) -> web.Response:
        if time.monotonic() > self._refresh_at_s:  # `apply` may have removed a metric or narrowed a range.
            self._refresh_at_s = time.monotonic() + REFRESH_EVERY_S
            with suppress(RitaError):  # Events go on while Redis is away.
                await asyncio.to_thread(self._check.refresh)
        events = self._check.decode(payloads)
        if doubt := doubt_about(events):
            events = await asyncio.to_thread(self._check.decode_afresh, payloads, doubt)
        if good := [at for at in range(len(payloads)) if at not in events.problems]:
            await self._send([events.individuals[at] for at in good], [payloads[at] for at in good])
        refused, bad_entries = _named(events.problems.items()), _named(events.bad_entries)
        if refused and not good:
            status = HTTPStatus.UNPROCESSABLE_ENTITY
        else:  # No error status while any event was stored, since the caller would send them all again.
            status = HTTPStatus.MULTI_STATUS if refused or bad_entries else HTTPStatus.OK
        return json_answer({"accepted": len(good), "refused": refused, "bad_entries": bad_entries}, status)

    async def _send(self, individuals: list[str], payloads: list[bytes]) -> None:
        answer: asyncio.Future[Unavailable | None] = asyncio.get_running_loop().create_future()

        def done(error: Unavailable | None) -> None:
            if not answer.done():
                answer.set_result(error)

        try:
            self._outbox.start_sending(individuals, payloads, done)
            self._busy.set()
            error = await asyncio.wait_for(answer, SEND_TIMEOUT_S + _GRACE_S)
        except Unavailable as refused:
            error = refused
        except TimeoutError:
            error = Unavailable(f"Kafka at {self._clients.servers} does not answer.")
        if error and not self._failing:
            logger.warning("Events cannot be written.", cause=str(error))
        elif self._failing and not error:
            logger.info("Events are written again.")
        self._failing = error is not None
        if error:
            raise Unavailable(
                f"{error} Some may have arrived, so give events an `id` to send them again safely."
            )

    async def _poll(self) -> None:
        while True:
            self._outbox.poll()
            if self._outbox.broken:
                with suppress(RitaError):  # Until this works, requests fail with the cause.
                    self._outbox = await asyncio.to_thread(Outbox, self._clients, SEND_TIMEOUT_S)
            if self._waiting_events:
                await asyncio.sleep(_BUSY_POLL_S)
            else:
                self._busy.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._busy.wait(), _IDLE_POLL_S)


def _events_in(body: bytes) -> list[bytes]:
    """Each event stays as it was written, so the worker decodes exactly what was checked."""
    body = body.removeprefix(codecs.BOM_UTF8).strip()
    try:
        events = (
            _decode_list(body) if body.startswith(b"[") else [msgspec.json.decode(body, type=msgspec.Raw)]
        )
    except (ValueError, RecursionError):
        details = "The body is not JSON. Send one event, or a list of events, uncompressed and in UTF-8."
        raise RequestError(HTTPStatus.BAD_REQUEST, "PARSE_ERROR", details) from None
    if len(events) > MOST_EVENTS:
        details = f"The list has over {MOST_EVENTS} events. {_SHORTER}"
        raise RequestError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "GENERAL", details)
    return list(map(bytes, events))


def _named(problems: Iterable[tuple[int, Problem]]) -> list[dict[str, Any]]:
    return [{"index": at, **problem._asdict()} for at, problem in sorted(problems)]
