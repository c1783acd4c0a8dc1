"""The limits of the HTTP server, on the ports of real processes."""

import errno
import http.client
import resource
import socket
from contextlib import ExitStack, closing, contextmanager, suppress
from unittest.mock import Mock

import psutil
import pytest

from stream_rita import RitaError
from stream_rita.runtime.http import listen

OPEN_FILES = 256


@contextmanager
def open_files_limited_to(count):
    """A process that starts meanwhile inherits the limit."""
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def health(connection):
    connection.request("GET", "/healthz")
    with connection.getresponse() as answer:
        return answer.status, answer.read()


@pytest.mark.parametrize("command", ["serve", "worker"])
def test_unfinished_requests_beyond_the_file_limit_shut_nobody_out(live, command):
    experiment = live()
    with open_files_limited_to(OPEN_FILES):
        process = experiment.start(command)
    experiment.wait_until(lambda: process.get("/healthz")[0] == 200)
    address = "127.0.0.1", process.port

    with open_files_limited_to(2048), ExitStack() as stack:
        regular = stack.enter_context(closing(http.client.HTTPConnection(*address, timeout=30)))
        unfinished = []
        for count in range(1200):
            if count % 50 == 0:  # A client that keeps making requests keeps its connection.
                assert health(regular) == (200, b"OK\n")
            unfinished.append(stack.enter_context(socket.create_connection(address, timeout=30)))
            unfinished[-1].sendall(b"GET /healthz HTTP/1.1\r\nHost: lookup\r\n")
        assert process.get("/healthz")[0] == 200
        assert unfinished[0].recv(1) == b""
    assert 1 <= process.log.count("Too many connections.") < 10
    assert "Traceback" not in process.log


def test_large_unfinished_requests_take_bounded_memory(live):
    experiment = live()
    with open_files_limited_to(4096), ExitStack() as stack:
        server = experiment.start("serve")
        experiment.wait_until(lambda: server.get("/healthz")[0] == 200)
        resident = psutil.Process(server.process.pid).memory_info
        before = resident().rss
        for _ in range(1500):  # 300 MB in all, on fewer connections than the limit.
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), timeout=30))
            with suppress(ConnectionError):
                connection.sendall(b"GET /healthz HTTP/1.1\r\nCookie: " + b"x" * 200_000)
        assert server.get("/healthz")[0] == 200
        assert resident().rss - before < 200e6
    assert "Too many connections." in server.log


def test_a_malformed_request_is_refused_and_its_headers_are_not_logged(live):
    experiment = live()
    server = experiment.start("serve")
    experiment.wait_until(lambda: server.get("/healthz")[0] == 200)
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\nAuthorization Bearer a-secret\r\n\r\n")
        assert connection.recv(100).split()[1] == b"400"
    assert "a-secret" not in server.log


def test_a_port_in_use_asks_for_another():
    with listen("127.0.0.1", 0) as taken, pytest.raises(RitaError, match="Pass another port"):
        listen(*taken.getsockname())


@pytest.mark.parametrize("number", [errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT, socket.EAI_NONAME])
def test_a_wrong_host_asks_for_another(number, monkeypatch):
    monkeypatch.setattr(socket, "create_server", Mock(side_effect=OSError(number, "It failed")))
    with pytest.raises(RitaError, match="Pass an address of this machine"):
        listen("elsewhere", 8016)
