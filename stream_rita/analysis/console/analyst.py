"""Keeps each experiment's findings current, in the background."""

import shutil
import threading
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

from stream_rita.analysis.console.studies import Study, Version, study
from stream_rita.analysis.console.watcher import Watcher
from stream_rita.config import Config
from stream_rita.core.errors import RitaError
from stream_rita.core.events.lifecycle import Lifecycle
from stream_rita.runtime.children import in_child

_LOOK_EVERY_S = 0.5
_RETRY_S = 20.0
_LONGEST_REST_S = 15.0


class _Failure(NamedTuple):
    cause: str | None
    retry_at_s: float


_NO_FAILURE = _Failure(None, 0)


class Analyst:
    """Holds each experiment's latest study. It studies one again only after a close or a change."""

    def __init__(self, config: Config, watcher: Watcher, folder: Path) -> None:
        self._config, self._watcher, self._folder = config, watcher, folder / "rows"
        self._origin = ""  # The `View.origin` that the studies belong to.
        self._studies: dict[str, Study] = {}
        self._failures: dict[str, _Failure] = {}

    def study_of(self, lifecycle: Lifecycle) -> Study | None:
        """Its latest study, which may be of an earlier period."""
        view = self._watcher.view
        return self._studies.get(lifecycle.name) if view and view.origin == self._origin else None

    def failure_of(self, lifecycle: Lifecycle) -> str | None:
        """Why its last study failed, if it did."""
        return self._failures.get(lifecycle.name, _NO_FAILURE).cause

    def is_behind(self, lifecycle: Lifecycle) -> bool:
        held = self.study_of(lifecycle)
        return lifecycle.period > 1 and (held is None or held.version < Version.of(lifecycle))

    def run(self, stopping: threading.Event) -> None:
        rest_s = _LOOK_EVERY_S
        while not stopping.wait(rest_s):
            began_s = time.monotonic()
            self.catch_up(stopping)
            # Short periods would otherwise keep a core busy all the time.
            rest_s = min(_LOOK_EVERY_S + time.monotonic() - began_s, _LONGEST_REST_S)

    def catch_up(self, stopping: threading.Event) -> None:
        view = self._watcher.view
        if view is None or self._watcher.problem:
            return
        if view.origin != self._origin:
            self._studies, self._failures = {}, {}
            self._origin = view.origin
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder.mkdir()
        # Periods are taken from the checkpoint: a close that is only in `.control` has no history yet.
        due = {
            each.name: self._studies.get(each.name)
            for each in view.checkpointed
            if self.is_behind(each)
            and time.monotonic() >= self._failures.get(each.name, _NO_FAILURE).retry_at_s
        }
        if not due:
            return
        try:
            for name, result in in_child(partial(study, self._config, dict(due), self._folder), stopping):
                del due[name]
                self._keep(name, result)
        except RitaError as error:
            for name in due:
                self._keep(name, str(error))

    def _keep(self, name: str, result: Study | str) -> None:
        if isinstance(result, Study):
            self._studies[name] = result
            self._failures.pop(name, None)
        else:
            self._failures[name] = _Failure(result, time.monotonic() + _RETRY_S)
