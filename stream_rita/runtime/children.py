"""Runs long work in a process of its own, so that it holds up no thread and its memory is given back."""

import multiprocessing
import signal
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TypeVar

from stream_rita.core.errors import RitaError
from stream_rita.runtime.scratch import scratch_folder
from stream_rita.runtime.together import stop_with_parent

T = TypeVar("T")


def in_child(work: Callable[[], Iterable[T]], stopping: threading.Event) -> Iterator[T]:
    """Yields what the picklable `work` yields. Raises its RitaError, or one as soon as `stopping` is set."""
    spawning = multiprocessing.get_context("spawn")
    receiving, sending = spawning.Pipe(duplex=False)
    with receiving, scratch_folder() as scratch:
        child = spawning.Process(target=_run, args=(work, sending, scratch), name="analysis", daemon=True)
        with sending:  # Once only the child holds this end, its exit ends the pipe.
            child.start()
        try:
            while not stopping.is_set():
                if receiving.poll(0.2):
                    if isinstance(result := receiving.recv(), RitaError):
                        raise result
                    if result is None:
                        return
                    yield result
            raise RitaError("The service is stopping.")
        except (EOFError, OSError):  # OSError if it died part way through sending a result.
            raise RitaError(
                "The process that reads the history stopped early. See the log, and check that it "
                "has enough memory."
            ) from None
        finally:
            child.kill()
            child.join()


def _run(work: Callable[[], Iterable[object]], sending: Connection, scratch: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then ends this process.
    threading.Thread(target=stop_with_parent, daemon=True).start()
    tempfile.tempdir = str(scratch)  # The parent removes it, even after a kill.
    try:
        for result in work():
            sending.send(result)
        sending.send(None)
    except RitaError as error:
        sending.send(RitaError(str(error)))  # Not every subclass can be unpickled.
