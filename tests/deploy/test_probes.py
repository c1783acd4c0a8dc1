"""The probes of a real worker, run in this process so that a close can be held open."""

import json
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import structlog

from stream_rita.core.closing.close import Closing
from stream_rita.runtime.logs import set_up_logs
from stream_rita.runtime.monitoring import serve_monitoring
from stream_rita.worker import service
from stream_rita.worker.metrics import WorkerCollector
from tests.support.live import PATIENCE_S


def status(port, path):
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", timeout=PATIENCE_S) as answer:
            return answer.status
    except urllib.error.HTTPError as error:
        return error.code


@contextmanager
def running(config):
    """Yields the worker and its port."""
    worker = service.Worker(config)
    port = serve_monitoring("127.0.0.1", 0, WorkerCollector(worker), worker)
    assert (status(port, "/healthz"), status(port, "/readyz"), status(port, "/metrics")) == (200, 503, 200)
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(worker.run)
        try:
            yield worker, port
        finally:
            worker.stopping.set()
            done.result()


def test_a_closing_worker_and_a_standby_are_ready_and_only_a_stuck_one_is_unhealthy(live, monkeypatch):
    closing, may_finish, decide = threading.Event(), threading.Event(), Closing.decide

    def held(*arguments):
        closing.set()
        may_finish.wait(PATIENCE_S)
        return decide(*arguments)

    monkeypatch.setattr(Closing, "decide", held)
    experiment = live()
    config = experiment.connection.config
    with running(config) as first, running(config) as second:
        experiment.wait_until(lambda: status(first[1], "/readyz") == status(second[1], "/readyz") == 200)
        experiment.send([{"individual": name, "value": 1} for name in "ab"])
        experiment.boundary()
        assert closing.wait(PATIENCE_S)
        (_, standby), (_, owner) = sorted([first, second], key=lambda each: len(each[0].runners))
        assert {status(port, path) for port in (owner, standby) for path in ("/readyz", "/healthz")} == {200}

        monkeypatch.setattr(service, "STUCK_AFTER_S", 1.0)
        experiment.wait_until(lambda: (status(owner, "/healthz"), status(standby, "/healthz")) == (503, 200))
        may_finish.set()
        experiment.wait_until(lambda: status(owner, "/healthz") == 200)
        assert experiment.summaries(1)[0]["ranked"] == 2


def test_a_failed_scrape_is_logged_as_json(capsys):
    class Broken:
        is_healthy = is_ready = None

        def collect(self):
            raise ValueError("a fault of ours")

    set_up_logs("hints")
    try:
        port = serve_monitoring("127.0.0.1", 0, Broken(), Broken())
        assert status(port, "/metrics") == 500
    finally:
        structlog.reset_defaults()
    lines = map(json.loads, capsys.readouterr().err.splitlines())
    assert any("a fault of ours" in line.get("exception", "") for line in lines)
