"""Keeps each experiment's findings current, in the background."""

import threading
import time
from functools import partial
from pathlib import Path

from stream_rita.analysis.console.children import in_child
from stream_rita.analysis.console.studies import Study, Version, study
from stream_rita.analysis.console.watcher import Watcher
from stream_rita.config import Config
from stream_rita.core.errors import RitaError
from stream_rita.core.events.lifecycle import Lifecycle

_LOOK_EVERY_S = 0.5
_RETRY_S = 20.0
_LONGEST_REST_S = 15.0


class Analyst:
    """Holds each experiment's latest study. It studies one again only after a close or a change."""

    def __init__(self, config: Config, watcher: Watcher, folder: Path) -> None:
        self._config, self._watcher, self._folder = config, watcher, folder
        self._studies: dict[str, Study] = {}
        self._retry_at_s: dict[str, float] = {}
        self.failures: dict[str, str] = {}  # By experiment, why its last study failed.

    def study_of(self, lifecycle: Lifecycle) -> Study | None:
        """It may be of an earlier period."""
        held = self._studies.get(lifecycle.name)
        return held if held and held.version.began_s == Version.of(lifecycle).began_s else None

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
        # The checkpoint decides, because a close that only `.control` has is not in the history yet.
        due = [
            each.name
            for each in view.checkpointed
            if self.is_behind(each) and time.monotonic() >= self._retry_at_s.get(each.name, 0)
        ]
        if not due:
            return
        try:
            for name, result in in_child(partial(study, self._config, list(due), self._folder), stopping):
                due.remove(name)
                self._keep(name, result)
        except RitaError as error:
            for name in due:
                self._keep(name, str(error))

    def _keep(self, name: str, result: Study | str) -> None:
        if isinstance(result, Study):
            self._studies[name] = result
            self.failures.pop(name, None)
        else:
            self.failures[name], self._retry_at_s[name] = result, time.monotonic() + _RETRY_S
