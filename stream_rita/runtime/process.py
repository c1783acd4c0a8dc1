"""Runs a worker or a relay as the whole process, with logs, probes and a clean stop on a signal."""

import gc
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NoReturn

import structlog
from prometheus_client.registry import Collector

from stream_rita.runtime.logs import set_up_logs
from stream_rita.runtime.monitoring import serve_monitoring
from stream_rita.runtime.retrying import Service

STOP_PATIENCE_S = 15.0


def stop_on_signals(stopping: threading.Event) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())


def run_process(service: Service, collector: Collector, project: str, host: str, port: int) -> NoReturn:
    """Runs the service until SIGINT or SIGTERM, and then gives it `STOP_PATIENCE_S` to finish.

    The deadline is there because librdkafka can hang while a client closes. Exiting early loses nothing.
    """
    stop_on_signals(service.stopping)
    set_up_logs(project)
    serve_monitoring(host, port, collector, service)
    # A batch makes thousands of short-lived objects, which the garbage collector would scan many times.
    gc.set_threshold(200_000)
    # Python handles signals only on the main thread, so that thread must not be blocked in a call to Kafka.
    running = ThreadPoolExecutor(1).submit(service.run)
    while not (running.done() or service.stopping.is_set()):
        wait([running], 0.5)
    if wait([running], STOP_PATIENCE_S).done:
        running.result()
    else:
        structlog.get_logger().warning("Still waiting for Kafka. Exiting, which loses nothing.")
    os._exit(0)  # A normal exit would wait for the service's thread, and could hang closing other clients.
