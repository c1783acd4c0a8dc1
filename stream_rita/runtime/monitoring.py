"""Serves `/metrics`, `/healthz` and `/readyz`."""

import asyncio
import threading
from http import HTTPStatus

import structlog
from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.aiohttp import make_aiohttp_handler
from prometheus_client.registry import Collector

from stream_rita.runtime.http import listen, serve_http
from stream_rita.runtime.retrying import Service

MOST_CONNECTIONS = 128  # Only scrapers and probes connect.


def probe_answer(passed: bool) -> web.Response:
    status = HTTPStatus.OK if passed else HTTPStatus.SERVICE_UNAVAILABLE
    return web.Response(text=f"{status.phrase}\n", status=status)


def serve_monitoring(host: str, port: int, collector: Collector, service: Service) -> int:
    """Serves on a background thread until the process ends, and returns the port."""

    async def health(_: web.Request) -> web.Response:
        return probe_answer(service.is_healthy())

    async def readiness(_: web.Request) -> web.Response:
        return probe_answer(service.is_ready())

    registry = CollectorRegistry()
    registry.register(collector)
    ProcessCollector(registry=registry)
    app = web.Application()
    app.router.add_get("/metrics", make_aiohttp_handler(registry))
    app.router.add_get("/healthz", health)
    app.router.add_get("/readyz", readiness)

    listener = listen(host, port)
    port = int(listener.getsockname()[1])
    serving = serve_http(app, listener, MOST_CONNECTIONS, stopping=threading.Event())
    threading.Thread(target=asyncio.run, args=(serving,), daemon=True).start()
    structlog.get_logger().info("Serving metrics.", host=host, port=port)
    return port
