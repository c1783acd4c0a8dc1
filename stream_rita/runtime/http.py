"""The HTTP server behind lookups, metrics and probes.

It adds to aiohttp what keeps one client from shutting out the others: limits on the number of open
connections and on the memory that requests take.
"""

import asyncio
import errno
import logging
import socket
import sys
import threading
import time
from collections import OrderedDict
from typing import cast

import structlog
from aiohttp import web
from aiohttp.typedefs import Handler

from stream_rita.core.errors import RitaError

REQUEST_LIMIT_BYTES = 256 * 1024  # Head and body together.
ALL_REQUESTS_LIMIT_BYTES = 64 * 1024 * 1024
IDLE_TIMEOUT_S = 75.0  # Longer than the 60 s for which load balancers usually keep an idle connection.
_STOP_TIMEOUT_S = 5.0
_WARN_EVERY_S = 10.0
_BACKLOG, _ACCEPTED_AT_ONCE = 2048, 16
# aiohttp would log a traceback for each malformed request, and quote its headers, which can hold a token.
_SILENT = logging.Logger("aiohttp", logging.CRITICAL)

logger = structlog.get_logger()


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        is_port = error.errno in (errno.EADDRINUSE, errno.EACCES)
        remedy = "another port" if is_port else "an address of this machine as the host, such as 127.0.0.1"
        raise RitaError(f"Cannot listen on {host}:{port}: {error.strerror}. Pass {remedy}.") from None


async def serve_http(
    app: web.Application, listener: socket.socket, most_connections: int, stopping: threading.Event
) -> None:
    """Returns once `stopping` is set and the requests in progress are answered."""
    loop, connections = asyncio.get_running_loop(), _OpenConnections(_within_file_limit(most_connections))
    app.middlewares.insert(0, _around_request)
    runner = web.AppRunner(app, shutdown_timeout=_STOP_TIMEOUT_S)
    await runner.setup()
    # asyncio accepts `backlog` sockets at a time, before any can be closed to make room. So it is given a
    # small number, and the kernel's queue is made longer afterwards.
    server = await loop.create_server(
        lambda: _Connection(cast(web.Server, runner.server), connections),
        sock=listener,
        backlog=_ACCEPTED_AT_ONCE,
    )
    listener.listen(_BACKLOG)
    while not stopping.is_set():
        await asyncio.sleep(0.2)
    server.close()
    await runner.cleanup()


def _within_file_limit(connections: int) -> int:
    """Leaves half of the process's file descriptors for Kafka, Redis and sockets that are being accepted."""
    if sys.platform == "win32":  # Sockets are not file descriptors there.
        return connections
    import resource

    return min(connections, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)


class _OpenConnections:
    """Holds the open connections, each with the number of bytes that it has sent since its last answer.

    When they are too many or hold too much, it closes those that have gone longest without a request. A
    timeout alone would not do, because a client can open new connections faster than the old ones time out.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._bytes: OrderedDict[asyncio.Transport, int] = OrderedDict()  # The next to be closed is first.
        self._total_bytes = 0
        self._closed, self._next_warning_s = 0, 0.0

    def add(self, transport: asyncio.Transport) -> None:
        self._bytes[transport] = 0
        self._make_room()

    def remove(self, transport: asyncio.Transport) -> None:
        self._total_bytes -= self._bytes.pop(transport, 0)

    def received(self, transport: asyncio.Transport, count: int) -> None:
        if self._bytes[transport] > REQUEST_LIMIT_BYTES:
            transport.abort()
        self._bytes[transport] += count
        self._total_bytes += count
        self._make_room()

    def request_began(self, transport: asyncio.Transport) -> None:
        if transport in self._bytes:
            self._bytes.move_to_end(transport)

    def request_ended(self, transport: asyncio.Transport) -> None:
        if transport in self._bytes:
            self._total_bytes -= self._bytes[transport]
            self._bytes[transport] = 0

    def _make_room(self) -> None:
        while len(self._bytes) > self._limit or self._total_bytes > ALL_REQUESTS_LIMIT_BYTES:
            self._close(next(iter(self._bytes)))

    def _close(self, transport: asyncio.Transport) -> None:
        self.remove(transport)
        transport.abort()
        self._closed += 1
        if time.monotonic() >= self._next_warning_s:
            self._next_warning_s = time.monotonic() + _WARN_EVERY_S
            logger.warning(
                "Too many connections. Closing those that have gone longest without a request.",
                open=len(self._bytes),
                unanswered_bytes=self._total_bytes,
                closed_so_far=self._closed,
                client=transport.get_extra_info("peername"),
            )


class _Connection(web.RequestHandler):
    """aiohttp's side of one connection. It keeps `_OpenConnections` informed."""

    def __init__(self, server: web.Server, connections: _OpenConnections) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            keepalive_timeout=IDLE_TIMEOUT_S,  # It also ends a request whose head never finishes.
            max_field_size=REQUEST_LIMIT_BYTES,
            auto_decompress=False,
            logger=_SILENT,
            access_log=_SILENT,
        )
        self.connections = connections

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.socket = cast(asyncio.Transport, transport)  # aiohttp clears `transport` as soon as it closes.
        self.connections.add(self.socket)

    def connection_lost(self, exc: BaseException | None) -> None:
        self.connections.remove(self.socket)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if not self.socket.is_closing():
            self.connections.received(self.socket, len(data))
            super().data_received(data)


@web.middleware
async def _around_request(request: web.Request, handler: Handler) -> web.StreamResponse:
    connection = cast(_Connection, request.protocol)
    connection.connections.request_began(connection.socket)
    try:
        return await handler(request)
    except web.HTTPException:
        raise
    except Exception:
        logger.exception("A request failed.")
        raise web.HTTPInternalServerError from None
    finally:
        connection.connections.request_ended(connection.socket)
