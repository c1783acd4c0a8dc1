"""Says in a few words what state each experiment and the stream are in, and what needs attention."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple

from stream_rita.analysis.console.analyst import Analyst
from stream_rita.analysis.console.studies import Study
from stream_rita.analysis.console.watcher import View
from stream_rita.backends.status import ExperimentStatus
from stream_rita.core.estimates.guardrails import State
from stream_rita.core.estimates.intervals import Interval
from stream_rita.core.estimates.verdict import Result
from stream_rita.core.events.lifecycle import Lifecycle
from stream_rita.core.events.ticks import next_tick_s
from stream_rita.core.words import counted_noun

_OVERDUE_S = 60.0
_MANY = 0.05  # Of a period's records.


class Label(NamedTuple):
    text: str
    tone: Literal["good", "bad", "plain", "waiting"]


class Concern(NamedTuple):
    """Something that needs attention. The front page shows only `what`."""

    what: str
    advice: str = ""


@dataclass(frozen=True)
class Overview:
    """One experiment, as its line on the front page and the top of its own page show it."""

    lifecycle: Lifecycle
    status: ExperimentStatus | None  # None once it is removed.
    study: Study | None
    is_behind: bool  # Whether a newer study is due.
    state: str
    verdict: Label
    lift: Interval | None  # Against the arm that is hardest to beat.
    next_close_s: float | None
    concerns: list[Concern]

    def matches(self, search: str) -> bool:
        settings = self.lifecycle.experiment
        words = [settings.name, settings.metric, settings.layer or "", self.state, self.verdict.text]
        text = " ".join([*words, *settings.arms, *(each.what for each in self.concerns)]).casefold()
        return all(word in text for word in search.casefold().split())


def overview_of(view: View, analyst: Analyst, lifecycle: Lifecycle) -> Overview:
    status, study = view.status.experiments.get(lifecycle.name), analyst.study_of(lifecycle)
    due_s = math.inf if lifecycle.removed else next_tick_s(view.timeline, lifecycle)
    concerns = _of_findings(study) if study and lifecycle.ended is None and not lifecycle.is_off else []
    concerns += _of_records(status) if status and lifecycle.ended is None else []
    if view.time_s > due_s + _OVERDUE_S:
        concerns.append(Concern("Its close is overdue", "Check that a worker runs, and the relay if any."))
    if failure := analyst.failure_of(lifecycle):
        concerns.append(
            Concern("Its findings could not be worked out", f"{failure} The console tries again.")
        )
    return Overview(
        lifecycle=lifecycle,
        status=status,
        study=study,
        is_behind=analyst.is_behind(lifecycle),
        state=_state(lifecycle),
        verdict=_verdict(lifecycle, study),
        lift=_lift(study) if study else None,
        next_close_s=due_s if due_s < math.inf else None,
        concerns=concerns,
    )


def overviews(view: View, analyst: Analyst) -> list[Overview]:
    """Experiments that need attention come first, and ended or removed ones come last."""
    found = [overview_of(view, analyst, lifecycle) for lifecycle in view.timeline.lifecycles.values()]
    return sorted(
        found, key=lambda each: (not each.concerns, each.lifecycle.removed, each.lifecycle.ended is not None)
    )


def stream_concerns(view: View) -> list[Concern]:
    status, concerns = view.status, []
    if not status.workers:
        advice = "Events wait in Kafka, and no period closes. Start `stream-rita worker`."
        concerns.append(Concern("No worker is running", advice))
    elif unowned := sum(shard.owner is None for shard in status.shards):
        advice = "This passes in seconds after a restart. If it stays, read the workers' logs."
        concerns.append(Concern(f"No worker has taken {counted_noun(unowned, 'shard')}", advice))
    if missing := sum(shard.checkpoint_age_s is None for shard in status.shards):
        advice = "Lookups fail and counts are missing until a worker has written it."
        concerns.append(Concern(f"Redis has no checkpoint of {counted_noun(missing, 'shard')}", advice))
    if status.relay and status.relay.problem:
        concerns.append(Concern("The relay needs attention", status.relay.problem))
    return concerns


def rejections(view: View) -> list[tuple[str, int]]:
    """The workers' and the relay's counts by reason, with the commonest first."""
    relay = view.status.relay
    return (Counter(view.status.rejections) + Counter(relay.rejections if relay else {})).most_common()


def _state(lifecycle: Lifecycle) -> str:
    states = {
        "removed": lifecycle.removed,
        "off": lifecycle.is_off,
        "ended": lifecycle.ended is not None,
        "paused": lifecycle.paused,
    }
    return next((state for state, holds in states.items() if holds), "running")


def _verdict(lifecycle: Lifecycle, study: Study | None) -> Label:
    if not lifecycle.experiment.holdout:
        return Label("No holdout", "plain")
    if lifecycle.period == 1:
        return Label("No closed period", "waiting")
    if study is None or study.findings.holdout is None:
        return Label("Being worked out", "waiting")
    if study.verdict.harmed:
        return Label("Does harm", "bad")
    if study.verdict.helped is not None:
        return Label("Helps", "good") if study.verdict.helped else Label("Does harm", "bad")
    results = {versus.result for versus in study.findings.holdout.versus}
    if Result.too_few in results:
        return Label("Too few to say", "waiting")
    return Label("No clear difference" if results <= {Result.unclear, Result.better} else "Unclear", "plain")


def _lift(study: Study) -> Interval | None:
    if (holdout := study.findings.holdout) is None:
        return None
    lifts = filter(None, (versus.lift for versus in holdout.versus))
    return min(lifts, key=lambda lift: lift.estimate * holdout.sign, default=None)


def _of_findings(study: Study) -> list[Concern]:
    holdout, concerns = study.findings.holdout, []
    option = f"--experiment {study.lifecycle.name}"
    if study.verdict.helped is False:
        advice = (
            f"`stream-rita end --arm ARM {option}` gives everyone one arm, and `stream-rita off {option}` "
            "gives them the default."
        )
        concerns.append(Concern("A single arm does better", advice))
    if holdout and any(versus.took_part_less for versus in holdout.versus):
        concerns.append(Concern("People take part less", "Find out why, before you trust any gain."))
    for guardrail in holdout.guardrails if holdout else ():
        if guardrail.metric and guardrail.state == State.harm:
            advice = f"`stream-rita off {option}` gives everyone the default arm while you find out why."
            concerns.append(Concern(f"The guardrail {guardrail.metric} shows harm", advice))
    return concerns


def _of_records(status: ExperimentStatus) -> list[Concern]:
    concerns, last = [], status.last_period
    if status.misexposed:
        advice = "Check that the app delivers what lookups answer, and gives events the same attributes."
        concerns.append(Concern("People outside it got another arm than the default", advice))
    if last is None:
        return concerns
    if last.status == "too_few":
        concerns.append(Concern("Its last period had too few responses", last.detail or ""))
    lost, rejected = sum(last.uncredited.values()), last.events["rejected"]
    many = _MANY * (last.events["applied"] + lost + rejected)
    if lost > many:
        advice = "They named another arm, or came late. Check that the app looks arms up after each close."
        concerns.append(Concern(f"Over {_MANY:.0%} of its last period's records were uncredited", advice))
    if rejected > many:
        advice = "The front page gives the reasons."
        concerns.append(Concern(f"Over {_MANY:.0%} of its last period's records were rejected", advice))
    return concerns
