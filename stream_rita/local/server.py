"""The life of one server process: start, stop, kill, and start again on the same port and data."""

import socket
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import ClassVar, Self

from stream_rita.local.workspace import Command, Workspace

HOST = "127.0.0.1"
START_TIMEOUT_S = 120
STOP_TIMEOUT_S = 30


def free_port() -> int:
    """A loopback port for a server that is about to start.

    It is left in TIME_WAIT, so for a minute Linux gives it only to a server that asks for it by number.
    """
    with socket.create_server((HOST, 0)) as probe, socket.create_connection(probe.getsockname()):
        probe.accept()[0].close()  # The side that closes first is the one that waits.
        return int(probe.getsockname()[1])


class Server(ABC):
    """As a context manager, starts on entry, and leaves neither process nor data on exit."""

    name: ClassVar[str]
    # Read from the log, which needs no credentials and cannot come from another process on our port.
    ready_line: ClassVar[str]

    def __init__(self) -> None:
        self._held_ports = ExitStack()
        self.port = self.hold_port()
        self.process: subprocess.Popen[bytes] | None = None
        self._workspace: Workspace | None = None

    def hold_port(self) -> int:
        """A port that Linux gives to no other socket until `close`, even while the server is down."""
        port = free_port()
        if sys.platform == "linux":  # Elsewhere, the server could not bind a port that is held.
            holder = self._held_ports.enter_context(socket.socket())
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind((HOST, port))
        return port

    @abstractmethod
    def prepare(self) -> Command:
        """Install and write what the server needs, and return the command that runs it."""

    @property
    def workspace(self) -> Workspace:
        self._workspace = self._workspace or Workspace()
        return self._workspace

    @property
    def directory(self) -> Path:
        return self.workspace.directory

    def start(self) -> None:
        """Return once the server takes requests."""
        self.launch()
        self.wait_until_ready()

    def launch(self) -> None:
        """Start the process, unless it is running, without waiting for it."""
        if self.process is None or self.process.poll() is not None:
            self.process = self.workspace.spawn(self.prepare())

    def wait_until_ready(self, timeout_s: float = START_TIMEOUT_S) -> None:
        assert self.process, "launch() comes first"
        if self.workspace.wait_for(self.ready_line, timeout_s):
            return
        if self.process.poll() is not None:
            raise self.workspace.failure(
                f"{self.name} exited with status {self.process.returncode} while starting on "
                f"{HOST}:{self.port}. Fix the cause below and try again."
            )
        self.kill()
        raise self.workspace.failure(
            f"{self.name} was not ready after {timeout_s:g} s. "
            "Check that the machine has CPU, memory and disk to spare, and try again."
        )

    def stop(self) -> None:
        """Shut down cleanly, keeping the data."""
        if self.process:
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(STOP_TIMEOUT_S)
        self.kill()

    def kill(self) -> None:
        """Crash, as by kill -9, keeping the data."""
        if self.process:
            self.process.kill()
            self.process.wait()

    def close(self) -> None:
        """Kill the server and remove its data."""
        workspace, self._workspace = self._workspace, None
        if workspace:
            workspace.close()
        self._held_ports.close()

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


@contextmanager
def running(*servers: Server) -> Iterator[None]:
    """Start the servers side by side, and close them all when the block ends."""
    with ExitStack() as stack:
        for server in servers:
            stack.callback(server.close)
            server.launch()
        for server in servers:
            server.wait_until_ready()
        yield
