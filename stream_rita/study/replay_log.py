"""Replays a real log: checks all of it, then sends it in time order with a boundary after each period."""

import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from stream_rita.backends.watching import wait_for_checkpoints
from stream_rita.core.closing.summary import Summary
from stream_rita.core.errors import RitaError
from stream_rita.core.events.fields import NAME_LIMIT, iso_time
from stream_rita.core.events.parsing import Event
from stream_rita.core.events.timeline import Timeline
from stream_rita.core.settings import VALUE_LIMIT, Experiment
from stream_rita.core.words import counted_noun
from stream_rita.study.logfile import OutcomeLog
from stream_rita.study.replay import CHUNK, Feed, Progress


def replay_log(feed: Feed, log: OutcomeLog, on_summary: Callable[[Summary], object]) -> Progress:
    """Each value goes to the metric of each experiment. It then waits for the worker, if there is one."""
    now_ms, experiments = time.time() * 1000, [each.experiment for each in feed.lifecycles]
    for lifecycle in feed.lifecycles:
        _check_rows(log, feed.timeline, lifecycle.experiment)
        _check_times(log, lifecycle.boundary_s, now_ms)
    # A log without arms has no exposures, so each individual is sent one. It names the default arm, because
    # that is also what those outside the experiment get.
    exposure = {each.name: each.default_arm for each in experiments if each.enroll == "exposure"}
    unexposed = np.full(len(log.individuals), bool(exposure) and log.arms is None)
    ends = np.searchsorted(log.times_ms, log.boundary_times_ms).tolist()
    for start, end, boundary_ms in zip([0, *ends], ends, log.boundary_times_ms.tolist(), strict=False):
        for rows in (slice(at, min(at + CHUNK, end)) for at in range(start, end, CHUNK)):
            who = log.who[rows]
            new = log.individuals[np.unique(who[unexposed[who]])].tolist()
            feed.send(new, (Event(name, type="enroll", arms=exposure) for name in new), are_outcomes=False)
            unexposed[who] = False
            names = log.individuals[who].tolist()
            values = dict.fromkeys((each.metric for each in experiments), log.values[rows].tolist())
            arms = {} if log.arms is None else dict.fromkeys(feed.last_closed, log.arms[rows].tolist())
            # Seconds, because the worker would take the milliseconds of a log that starts at 0 for seconds.
            feed.send(names, feed.outcomes(names, values, arms, (log.times_ms[rows] / 1000).tolist()))
        if boundary_ms <= now_ms:  # A period that is still running stays open.
            feed.close_period(boundary_ms / 1000)
    feed.connection.sender.flush()
    if feed.periods and feed.connection.log.workers():
        feed.wait_for_summaries(on_summary)
        wait_for_checkpoints(feed.connection, feed.last_closed)
    return feed.progress()


def _check_rows(log: OutcomeLog, timeline: Timeline, experiment: Experiment) -> None:
    """Refuses a log with any row that the worker would reject, since nothing sent can be taken back."""

    def refuse(faulty: NDArray[np.bool_], cell: Callable[[int], str], complaint: str) -> None:
        if len(rows := np.flatnonzero(faulty)):
            first = rows[log.data_rows[rows].argmin()]
            raise RitaError(
                f"Nothing was sent, because the worker would reject {counted_noun(len(rows), 'row')}. "
                f"In data row {log.data_rows[first]}, {cell(first)} {complaint}"
            )

    refuse(
        np.array([len(name) > NAME_LIMIT for name in log.individuals])[log.who],
        lambda row: f"the individual {log.individuals[log.who[row]][:60]!r}",
        f"is longer than {NAME_LIMIT} characters. Use shorter ids.",
    )
    if (arms := log.arms) is not None:
        known = {None, *experiment.arms}
        refuse(
            np.array([arm not in known for arm in arms]),
            lambda row: f"the arm {arms[row][:60]!r}",
            f"is not one of {list(experiment.arms)}. Spell the arms the same way in the file and in "
            "the experiment, or leave out --arm.",
        )
    # A range that was changed takes effect at the next boundary, which ends the log's first period.
    first, later = (
        metrics[experiment.metric].range or (-VALUE_LIMIT, VALUE_LIMIT)
        for metrics in (timeline.metrics, timeline.project.metrics)
    )
    for low, high in dict.fromkeys([first, later]):
        applies = np.where(log.periods == 1, first == (low, high), later == (low, high))
        refuse(
            applies & ((log.values < low) | (log.values > high)),
            lambda row: f"the value {log.values[row]}",
            f"is outside the experiment's range, {low:g} to {high:g}. Correct the values, or use a config "
            "with another name and a wider range.",
        )


def _check_times(log: OutcomeLog, boundary_s: float | None, now_ms: float) -> None:
    if log.times_ms[-1] > now_ms:
        raise RitaError(
            f"The log runs until {iso_time(log.times_ms[-1] / 1000)}, which is in the future, so its periods "
            "cannot close. Check the unit and zone of its times."
        )
    if log.times_ms[0] < 0:
        raise RitaError("The log has times before 1970. Check the unit and format of its times.")
    if boundary_s is not None and log.times_ms[0] / 1000 < boundary_s:
        raise RitaError(
            f"The log starts before the experiment's last boundary, {iso_time(boundary_s)}, so the "
            "worker would ignore its boundaries as repeats. Use a config with another name."
        )
