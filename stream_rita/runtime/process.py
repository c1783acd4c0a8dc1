"""Makes a worker or a relay the whole process: its logs, its probes, and how it ends."""

import gc
import os
import signal
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NoReturn

import structlog
from prometheus_client.registry import Collector

from stream_rita.runtime.monitoring import serve_monitoring, set_up_logs
from stream_rita.runtime.retrying import Service

STOP_PATIENCE_S = 15.0


def run_process(service: Service, collector: Collector, experiment: str, host: str, port: int) -> NoReturn:
    """librdkafka can hang as a client closes. A service may end at any moment, so a stop has a deadline."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: service.stopping.set())
    set_up_logs(experiment)
    serve_monitoring(host, port, collector, service)
    # A batch is thousands of short-lived objects with no cycles, which the default would scan many times.
    gc.set_threshold(200_000)
    # Python handles signals on the main thread alone, and not while that is inside a call to Kafka.
    running = ThreadPoolExecutor(1).submit(service.run)
    while not (running.done() or service.stopping.is_set()):
        wait([running], 0.5)
    if wait([running], STOP_PATIENCE_S).done:
        running.result()
    else:
        structlog.get_logger().warning("Still waiting for Kafka. Exiting, which loses nothing.")
    os._exit(0)  # The interpreter's own clean-up would wait for that thread, and close more clients.
