"""Finds experiments' verdicts and guardrails from `.history`, and switches off those that do harm.

It runs in a child process, so that the worker itself never holds these sums, and no shard waits for them.
The sums stay on disk between checks, so each check reads only the periods that are new.
"""

import pickle
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import structlog

from stream_rita.backends.connection import Connection
from stream_rita.backends.history import Cursor, read_new
from stream_rita.backends.ports import Log
from stream_rita.core.errors import RitaError
from stream_rita.core.estimates.guardrails import Assessment, State
from stream_rita.core.estimates.sums import HistorySums, can_extend
from stream_rita.core.events.commands import Off
from stream_rita.core.events.lifecycle import Lifecycle
from stream_rita.core.formats.history import Block
from stream_rita.core.settings import Experiment, Metric
from stream_rita.runtime.scratch import writing_in
from stream_rita.worker.guard import Checked, Due, Sample

BY_ITSELF = "on_harm: "  # The `why` of an `off` starts with this when a worker sent it.
_WHY_LIMIT = 1000
_MOST_HELD_BYTES = 64 * 1024 * 1024  # Of blocks that wait to be added to their experiments' sums.
_BLOCK_BYTES = 1024  # About what a block takes beside its columns.
_STATES = {State.harm: -1, State.too_few: 0, State.no_harm: 1}
_VERDICTS = {False: -1, None: 0, True: 1}
logger = structlog.get_logger()


class SumFiles:
    """Holds the folder with each experiment's sums. Only one experiment's are in memory at a time."""

    def __init__(self, folder: Path, due: Mapping[str, Due], metrics: Mapping[str, Metric]) -> None:
        self._folder, self._due, self._metrics = folder, due, metrics

    def catch_up(self, log: Log, earlier: Mapping[str, Checked]) -> dict[str, Cursor]:
        """Adds each experiment's new periods, in one pass over the history."""
        cursors, periods = {}, {}
        for name, (lifecycle, period) in self._due.items():
            last = earlier.get(name)
            if last and last.cursor and can_extend(last.due.lifecycle, lifecycle):
                cursors[name] = last.cursor
            else:
                cursors[name] = Cursor()
                self._save(name, HistorySums(lifecycle, self._metrics, period))
            periods[name] = period + (lifecycle.ended is not None)  # The part before the end counts too.
        for name, blocks in _by_experiment(read_new(log, cursors, periods)):
            self._add(name, blocks)
        return cursors

    def load(self, name: str) -> HistorySums:
        with self._path(name).open("rb") as file:
            sums: HistorySums = pickle.load(file)
        sums.extend(*self._due[name])
        return sums

    def _add(self, name: str, blocks: list[Block]) -> None:
        sums = self.load(name)
        for block in blocks:
            sums.add(block)
        self._save(name, sums)

    def _save(self, name: str, sums: HistorySums) -> None:
        with writing_in(self._folder), self._path(name).open("wb") as file:
            pickle.dump(sums, file, protocol=5)  # This protocol writes an array without copying it.

    def _path(self, name: str) -> Path:
        return self._folder / str(self._due[name].lifecycle.number)


def check(
    connection: Connection,
    due: Mapping[str, Due],
    earlier: Mapping[str, Checked],
    metrics: Mapping[str, Metric],
    folder: Path,
) -> Iterator[Checked]:
    """Yields each experiment's figures. One that fails is logged, and the others go on."""
    files = SumFiles(folder, due, metrics)
    for name, cursor in files.catch_up(connection.log, earlier).items():
        try:
            yield Checked(due[name], _check_one(connection, due[name], files.load(name)), cursor)
        except RitaError:
            raise
        except Exception:
            logger.exception("The guardrails could not be checked.", experiment=name)


def _check_one(connection: Connection, due: Due, sums: HistorySums) -> list[Sample]:
    experiment, assessment = due.lifecycle.experiment, sums.assess(due.period)
    # The settings and the switch may have changed while the history was read.
    if experiment.on_harm == "off" and (
        off := off_for(connection.timeline().lifecycles[experiment.name], due, sums, assessment)
    ):
        connection.command(off)
        logger.warning("Switched off, because of harm.", experiment=off.experiment, why=off.why)
    return list(_samples(experiment, due.period, assessment))


def off_for(now: Lifecycle, due: Due, sums: HistorySums, assessment: Assessment) -> Off | None:
    """The command that switches the experiment off, if it should be."""
    if now.experiment != due.lifecycle.experiment:  # It is checked again, with the new settings.
        return None
    if now.experiment.on_harm != "off" or now.is_off or now.ended is not None:
        return None
    if overruled := overruled_in(now):
        assessment = sums.assess(due.period, joined_from=overruled + 1)
    if assessment.harm is None:
        return None
    among = f" among those who joined after period {overruled:,}," if overruled else ""
    return Off(now.name, f"{BY_ITSELF}by period {due.period:,},{among} {assessment.harm}"[:_WHY_LIMIT])


def overruled_in(lifecycle: Lifecycle) -> int | None:
    """The last period in which someone switched it on again after a worker had switched it off.

    The harm that they saw stays in everyone's totals, so only later entrants are new evidence.
    """
    switches = [entry for entry in lifecycle.log if entry.what in ("off", "on")]
    # The log keeps only its latest entries, and an `off` that has left it may have been a worker's.
    period, by_itself = (lifecycle.log[0].period if lifecycle.on_s and not switches else None), True
    for entry in switches:
        if entry.what == "off":
            by_itself = (entry.new or "").startswith(BY_ITSELF)
        elif by_itself:
            period = entry.period
    return period


def _by_experiment(blocks: Iterable[Block]) -> Iterator[tuple[str, list[Block]]]:
    """Gathers each experiment's blocks, so that its sums are not loaded again for every one."""
    held, size = defaultdict[str, list[Block]](list), 0
    for block in blocks:
        held[block.experiment].append(block)
        size += _BLOCK_BYTES + sum(column.content.nbytes for column in block.table.values())
        if size > _MOST_HELD_BYTES:
            yield from held.items()
            held, size = defaultdict(list), 0
    yield from held.items()


def _samples(experiment: Experiment, period: int, assessment: Assessment) -> Iterator[Sample]:
    verdict = assessment.verdict
    yield "verdict", _VERDICTS[verdict.helped], {}
    yield "verdict_period", period, {}
    for arm, lift in zip(experiment.arms, verdict.lifts, strict=True):
        if lift:
            yield "lift", lift.estimate, {"arm": arm}
            yield "lift_low", lift.low, {"arm": arm}
            yield "lift_high", lift.high, {"arm": arm}
    for guardrail in assessment.guardrails:
        # `kind` keeps participation apart from a metric of that name.
        labels = {"guardrail": guardrail.name, "kind": "metric" if guardrail.metric else "built_in"}
        yield "guardrail_state", _STATES[guardrail.state], labels
