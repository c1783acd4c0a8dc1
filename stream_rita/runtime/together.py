"""Runs several services under one command, each in a process of its own, and stops them together.

Threads would be simpler, but then a lookup would wait for Python's lock whenever the worker is busy.
"""

import faulthandler
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

import structlog

from stream_rita.core.errors import RitaError
from stream_rita.runtime.logs import set_up_logs
from stream_rita.runtime.process import STOP_PATIENCE_S, stop_on_signals

logger = structlog.get_logger()


def run_together(project: str, services: Mapping[str, Callable[[], object]]) -> None:
    """Returns after SIGINT or SIGTERM. If a service ends before that, it stops the others and raises.

    Each service must be picklable, and must return on SIGTERM. Its name is on each line that it logs.
    """
    set_up_logs(project)
    spawning, stopping = multiprocessing.get_context("spawn"), threading.Event()
    processes: list[BaseProcess] = [
        spawning.Process(target=_run_one, args=(project, service), name=name)
        for name, service in services.items()
    ]
    try:
        # Children inherit this, so Ctrl-C prints no traceback from one that is still starting.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for process in processes:
            process.start()
        stop_on_signals(stopping)
        logger.info("Started. Ctrl-C stops them all.", processes={each.name: each.pid for each in processes})
        while not (stopping.is_set() or wait([each.sentinel for each in processes], 0.2)):
            pass
        sentinels = wait([each.sentinel for each in processes], 0)
        ended = [] if stopping.is_set() else [each.name for each in processes if each.sentinel in sentinels]
    finally:
        _stop([each for each in processes if each.pid])
    if ended:
        raise RitaError(f"`{ended[0]}` stopped, so the other services were stopped too. See its log above.")


def _stop(processes: list[BaseProcess]) -> None:
    logger.info("Stopping.")
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + STOP_PATIENCE_S + 5
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()
        process.join()
    logger.info("Stopped.", exit_codes={each.name: each.exitcode for each in processes})


def _run_one(project: str, service: Callable[[], object]) -> None:
    faulthandler.enable()
    set_up_logs(project)
    threading.Thread(target=stop_with_parent, daemon=True).start()
    try:
        service()
    except RitaError as error:
        logger.error(str(error))
        sys.exit(1)


def stop_with_parent() -> None:
    """A parent that was killed would otherwise leave its services running, and holding their ports."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
