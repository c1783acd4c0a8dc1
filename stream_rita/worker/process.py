"""Makes a worker or a relay the whole process: its logs, its probes, and how it ends."""

import gc
import os
import signal
import threading
from typing import NoReturn

import structlog
from prometheus_client.registry import Collector

from stream_rita.worker.monitoring import serve_monitoring, set_up_logs
from stream_rita.worker.retrying import Service

STOP_PATIENCE_S = 15.0


def run_process(service: Service, collector: Collector, experiment: str, host: str, port: int) -> NoReturn:
    """librdkafka can hang as a client closes. A service may end at any moment, so a stop has a deadline."""

    def give_up() -> None:
        structlog.get_logger().warning("Kafka's client did not close. Exiting, which loses nothing.")
        os._exit(0)

    def stop(*_: object) -> None:
        service.stopping.set()
        deadline = threading.Timer(STOP_PATIENCE_S, give_up)
        deadline.daemon = True
        deadline.start()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    set_up_logs(experiment)
    serve_monitoring(host, port, collector, service)
    # A batch is thousands of short-lived objects with no cycles, which the default would scan many times.
    gc.set_threshold(200_000)
    service.run()
    os._exit(0)  # The interpreter's own clean-up would close more clients, beyond the timer's reach.
