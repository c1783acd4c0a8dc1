"""Puts the lookup service together: its routes, its probes and its port."""

import asyncio
import threading
from ipaddress import ip_address

import structlog
from aiohttp import web

from stream_rita.backends.redis.lookups import Lookups
from stream_rita.config import Config
from stream_rita.runtime.http import listen, serve_http
from stream_rita.runtime.monitoring import probe_answer
from stream_rita.serve import events
from stream_rita.serve.batching import REDIS_TIMEOUT_S, BatchedLookups
from stream_rita.serve.ofrep import Flags

MOST_CONNECTIONS = 10_000

logger = structlog.get_logger()


def make_app(config: Config) -> web.Application:
    lookups = Lookups(config, REDIS_TIMEOUT_S)
    batched = BatchedLookups(lookups)

    async def health(_: web.Request) -> web.Response:
        return probe_answer(True)

    async def readiness(_: web.Request) -> web.Response:
        return probe_answer(await batched.is_ready())

    app = web.Application()
    app.add_routes(
        [*Flags(config, batched).routes, web.get("/healthz", health), web.get("/readyz", readiness)]
    )
    if config.serve.events_token:
        intake = events.EventIntake(config, lookups)
        app.router.add_post(events.PATH, intake.take)
        app.cleanup_ctx.append(intake.keep_polling)
    else:
        app.router.add_post(events.PATH, events.refuse_events)
    return app


def serve_lookups(config: Config, host: str, port: int, stopping: threading.Event) -> None:
    """Returns once `stopping` is set and the requests in progress are answered."""
    app, listener = make_app(config), listen(host, port)
    address, port = listener.getsockname()[:2]
    logger.info("Serving lookups.", host=host, port=port, takes_events=bool(config.serve.events_token))
    if config.serve.token is None and not ip_address(address).is_loopback:
        logger.warning("Anyone who reaches this port can look up arms. Set STREAM_RITA_SERVE__TOKEN.")
    asyncio.run(serve_http(app, listener, MOST_CONNECTIONS, stopping))
