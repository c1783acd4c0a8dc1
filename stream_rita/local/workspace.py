"""A temporary directory and child processes, neither of which outlives this process."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from stream_rita.core.errors import RitaError

Command = Sequence[str | Path]

GUARD = Path(__file__).with_name("guard.py")
TAIL_LINES = 20


class Workspace:
    """Runs commands in one directory, with one log, in a process group led by `guard.py`.

    The terminal's Ctrl-C does not reach that group, so clients can finish before their servers go.
    """

    def __init__(self) -> None:
        if os.name != "posix":
            raise RitaError("Local servers need Linux or macOS. On Windows, run this inside WSL.")
        self.directory = Path(tempfile.mkdtemp(prefix="stream-rita-"))
        self._log = self.directory / "output.log"
        self._log.touch()
        self._log_start = 0
        self._children: list[subprocess.Popen[bytes]] = []
        self._guard = subprocess.Popen(
            [sys.executable, "-I", "-S", GUARD, self.directory],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )

    def spawn(self, command: Command, env: Mapping[str, str] | None = None) -> subprocess.Popen[bytes]:
        with self._log.open("ab") as log:
            self._log_start = log.tell()
            try:
                child = subprocess.Popen(
                    command,
                    cwd=self.directory,
                    env={**os.environ, **(env or {})},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    process_group=self._guard.pid,
                )
            except OSError as error:
                raise RitaError(
                    f"Could not run {command[0]}: {error.strerror}. Reinstall it, or take it off PATH."
                ) from error
        self._children.append(child)
        return child

    def output(self) -> str:
        """What the latest command has printed."""
        return self._log.read_bytes()[self._log_start :].decode(errors="replace")

    def wait_for(self, text: str, timeout_s: float) -> bool:
        """Whether the latest command prints `text` before it exits or the time is up."""
        deadline = time.monotonic() + timeout_s
        while text not in self.output():
            if self._children[-1].poll() is not None or time.monotonic() > deadline:
                return False
            time.sleep(0.02)
        return True

    def failure(self, message: str) -> RitaError:
        """An error that ends with the latest output, because the log goes with the directory."""
        lines = [line for line in self.output().splitlines() if line.strip()]
        # Java's stack frames would push the cause out of sight.
        tail = [line for line in lines if not line.startswith(("\tat ", "\t... "))][-TAIL_LINES:]
        return RitaError("\n  ".join([f"{message} Its log ends:", *(tail or ["(empty)"])]))

    def close(self) -> None:
        """Kill every process and remove the directory."""
        os.killpg(self._guard.pid, signal.SIGKILL)
        self._guard.communicate()
        for child in self._children:
            child.wait()
        shutil.rmtree(self.directory, ignore_errors=True)
