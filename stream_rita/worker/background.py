"""Runs calls on threads that never keep the process from ending."""

import threading
from concurrent.futures import Executor, Future
from typing import Any


class Background(Executor):
    """Starts a daemon thread for each call. A thread pool would wait at exit for a server that hangs."""

    def submit(self, call: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()

        def run() -> None:
            try:
                future.set_result(call(*args, **kwargs))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future
