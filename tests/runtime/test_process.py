"""How a worker or a relay ends."""

import subprocess
import sys

STUCK = """
import os, signal, threading
from confluent_kafka import Producer
from prometheus_client import CollectorRegistry
from stream_rita.runtime import process
from stream_rita.runtime.retrying import Service

class Stuck(Service):
    is_ready = is_healthy = lambda self: True

    def _serve(self):
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGTERM)).start()
        Producer({"transactional.id": "no brokers"}).init_transactions(600)

process.STOP_PATIENCE_S = 0.1
process.run_process(Stuck(), CollectorRegistry(), "stuck", "127.0.0.1", 0)
"""


def test_sigterm_ends_a_service_that_hangs_inside_a_call_to_kafka():
    done = subprocess.run([sys.executable, "-c", STUCK], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0 and "Still waiting for Kafka" in done.stderr
