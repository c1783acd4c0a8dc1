"""After each close, starts a child process that checks the experiments' verdicts and guardrails."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import structlog

from stream_rita.backends.connection import Connection
from stream_rita.backends.history import Cursor
from stream_rita.config import Config
from stream_rita.core.errors import RitaError
from stream_rita.core.events.lifecycle import Lifecycle
from stream_rita.core.settings import Metric
from stream_rita.core.state.counts import ShardState
from stream_rita.runtime.children import in_child
from stream_rita.runtime.logs import set_up_logs
from stream_rita.runtime.scratch import scratch_folder

_LOOK_EVERY_S = 1.0
_RETRY_S = 60.0
_LONGEST_REST_S = 60.0
_NICENESS = 5  # A busy shard then gets three quarters of a core that they share.
logger = structlog.get_logger()

Sample = tuple[str, float, dict[str, str]]  # A metric's name, its value and its labels.


class Due(NamedTuple):
    """An experiment to check, after a period that every shard has closed."""

    lifecycle: Lifecycle
    period: int

    def repeats(self, other: "Due") -> bool:
        return (self.period, self.lifecycle.experiment) == (other.period, other.lifecycle.experiment)


class Checked(NamedTuple):
    """The result of one experiment's check, and how far into the history its sums on disk reach."""

    due: Due
    samples: list[Sample]
    cursor: Cursor | None  # None if the sums cannot be trusted, and must be made again.


def closed_in(state: ShardState) -> Iterator[Due]:
    """The experiments with a holdout and a closed period. Only shard 0's state has the summaries."""
    for lifecycle in state.timeline.live:
        own = state.experiments[lifecycle.name]
        if lifecycle.experiment.holdout and own.summary:
            period = own.ended_in - 1 if own.ended_in else own.summary.period
            yield Due(lifecycle, period)


class Guard:
    """Holds each experiment's latest figures while this worker runs shard 0, and a folder for their sums."""

    def __init__(self, config: Config) -> None:
        self._config, self._cleanup = config, ExitStack()
        self._folder: Path | None = None
        self._checked: dict[str, Checked] = {}
        self._due_since_s: dict[str, float] = {}

    def samples(self, experiment: str) -> Iterator[Sample]:
        if checked := self._checked.get(experiment):
            yield from checked.samples
        if since_s := self._due_since_s.get(experiment):
            yield "verdict_wait_seconds", time.monotonic() - since_s, {}

    def run(self, state_of: Callable[[], ShardState | None], stopping: threading.Event) -> None:
        """`state_of` gives shard 0's committed state, or None if this worker does not run that shard."""
        rest_s = _LOOK_EVERY_S
        with self._cleanup:
            while not stopping.wait(rest_s):
                began_s = time.monotonic()
                if (state := state_of()) is None:
                    self._cleanup.close()
                    self._folder, self._checked, self._due_since_s, rest_s = None, {}, {}, _LOOK_EVERY_S
                elif self._catch_up(state, stopping):
                    # Short periods would otherwise keep a core busy all the time.
                    rest_s = min(_LOOK_EVERY_S + time.monotonic() - began_s, _LONGEST_REST_S)
                else:
                    rest_s = _RETRY_S

    def _catch_up(self, state: ShardState, stopping: threading.Event) -> bool:
        """Returns whether every experiment that was due has been checked."""
        checked = self._checked
        due = {
            name: each
            for each in closed_in(state)
            if (name := each.lifecycle.name) not in checked or not each.repeats(checked[name].due)
        }
        self._due_since_s = {name: self._due_since_s.get(name, time.monotonic()) for name in due}
        if not due:
            return True
        earlier = {name: checked[name] for name in due if name in checked}
        # A check that fails may have added only a part of the new blocks to the sums.
        checked |= {name: each._replace(cursor=None) for name, each in earlier.items()}
        try:
            self._folder = self._folder or self._cleanup.enter_context(scratch_folder())
            work = partial(_check, self._config, due, earlier, state.timeline.metrics, self._folder)
            for result in in_child(work, stopping):
                checked[result.due.lifecycle.name] = result
                del self._due_since_s[result.due.lifecycle.name]
        except (RitaError, OSError) as error:
            if not stopping.is_set():
                logger.warning("The guardrails could not be checked. Trying again soon.", cause=str(error))
        return not self._due_since_s


def _check(
    config: Config, due: dict[str, Due], earlier: dict[str, Checked], metrics: dict[str, Metric], folder: Path
) -> Iterator[Checked]:
    os.nice(_NICENESS)
    set_up_logs(config.name)
    from stream_rita.worker.checking import check  # Only the child needs the estimators.

    return check(Connection(config), due, earlier, metrics, folder)
