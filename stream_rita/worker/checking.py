"""Finds experiments' verdicts and guardrails from `.history`, and switches off those that do harm.

It runs in a child process, so that the worker itself never holds these sums, and no shard waits for them.
"""

from collections.abc import Iterable, Iterator, Mapping

import structlog

from stream_rita.backends.connection import Connection
from stream_rita.backends.history import read_history
from stream_rita.core.estimates.guardrails import Assessment, State
from stream_rita.core.estimates.sums import HistorySums
from stream_rita.core.events.commands import Off
from stream_rita.core.events.lifecycle import Lifecycle
from stream_rita.core.formats.history import Block
from stream_rita.core.settings import Experiment, Metric
from stream_rita.worker.guard import Due, Sample

BY_ITSELF = "on_harm: "  # Begins the `why` of an `off` that a worker sent.
_WHY_LIMIT = 1000
_MOST_SUMS = 1_000_000  # Of individuals times metrics, in one pass over the history.
_STATES = {State.harm: -1, State.too_few: 0, State.no_harm: 1}
_VERDICTS = {False: -1, None: 0, True: 1}
logger = structlog.get_logger()


def check(
    connection: Connection, due: list[Due], metrics: Mapping[str, Metric]
) -> Iterator[tuple[Due, list[Sample]]]:
    """Yields each experiment's figures. One that fails is logged, and costs the others nothing."""
    for batch in _batches(due):
        sums = _summed(batch, metrics, read_history(connection.log))
        for each in batch:
            own = sums.pop(each.lifecycle.name)
            try:
                assessment = own.assess(each.period)
            except Exception:
                logger.exception("The guardrails could not be checked.", experiment=each.lifecycle.name)
                continue
            # The settings and the switch may have changed while the history was read.
            if off := off_for(connection.timeline().lifecycles[each.lifecycle.name], each, own, assessment):
                connection.command(off)
                logger.warning("Switched off, because of harm.", experiment=off.experiment, why=off.why)
            yield each, list(_samples(each.lifecycle.experiment, each.period, assessment))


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


def _batches(due: list[Due]) -> Iterator[list[Due]]:
    batch, size = list[Due](), 0
    for each in due:
        needed = each.enrolled * (1 + len(each.lifecycle.experiment.guardrails))
        if batch and size + needed > _MOST_SUMS:
            yield batch
            batch, size = [], 0
        batch, size = [*batch, each], size + needed
    yield batch


def _summed(
    batch: list[Due], metrics: Mapping[str, Metric], history: Iterable[Block | None]
) -> dict[str, HistorySums]:
    sums = {each.lifecycle.name: HistorySums(each.lifecycle, metrics, each.period) for each in batch}
    for block in history:
        if block and block.experiment in sums:
            sums[block.experiment].add(block)
    return sums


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
