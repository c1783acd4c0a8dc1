"""Serves `/metrics`, `/healthz` and `/readyz`, and sets up the logs."""

import socket
import sys
import threading
from http import HTTPStatus
from http.server import ThreadingHTTPServer

import structlog
from prometheus_client import CollectorRegistry, MetricsHandler, ProcessCollector
from prometheus_client.registry import Collector

from stream_rita.core.errors import RitaError
from stream_rita.runtime.retrying import Service


def serve_monitoring(host: str, port: int, collector: Collector, service: Service) -> int:
    """Serves on a background thread, and returns the port."""
    probes = {"/healthz": service.is_healthy, "/readyz": service.is_ready}

    class Handler(MetricsHandler):
        registry = CollectorRegistry()
        timeout = 10

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                return super().do_GET()
            status = HTTPStatus.NOT_FOUND
            if path in probes:
                status = HTTPStatus.OK if probes[path]() else HTTPStatus.SERVICE_UNAVAILABLE
            self.send_response(status)
            self.end_headers()
            self.wfile.write(f"{status.phrase}\n".encode())
            return None

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

        def handle_error(self, *_: object) -> None:
            """The default prints a bare traceback among the JSON, even for a scraper that hung up."""
            if not isinstance(sys.exception(), ConnectionError):
                structlog.get_logger().exception("A scrape or probe failed.")

    Handler.registry.register(collector)
    ProcessCollector(registry=Handler.registry)
    try:
        server = Server((host, port), Handler)
    except OSError as error:
        raise RitaError(f"Cannot listen on {host}:{port}: {error.strerror}. Pass another --port.") from None
    threading.Thread(target=server.serve_forever, daemon=True).start()
    structlog.get_logger().info("Serving metrics.", host=host, port=server.server_port)
    return server.server_port


def set_up_logs(experiment: str) -> None:
    """One JSON object a line on standard error, or aligned text on a terminal."""

    def name_experiment(_: object, __: str, event: structlog.typing.EventDict) -> structlog.typing.EventDict:
        return {**event, "experiment": experiment}

    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso"),
            name_experiment,
            structlog.processors.format_exc_info,  # Without local variables, which hold users' data.
            structlog.dev.ConsoleRenderer() if sys.stderr.isatty() else structlog.processors.JSONRenderer(),
        ],
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
