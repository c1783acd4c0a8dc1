"""Every metric that a worker exports. None is labelled by individual."""

import time
from collections import Counter
from collections.abc import Iterator
from importlib.metadata import version

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from stream_rita.core.closing.summary import PROBABILITY_BINS, Summary, listed_fates
from stream_rita.core.events.lifecycle import Lifecycle
from stream_rita.core.events.ticks import next_tick_s
from stream_rita.core.state.counts import ShardState
from stream_rita.worker.guard import Guard, Sample
from stream_rita.worker.runner import Gauges
from stream_rita.worker.service import Worker
from stream_rita.worker.waits import Waits

PREFIX = "rita_"
_NOTABLE_WAIT_S = 1.0
# The spread of probabilities takes ten series for each arm, which is too many for a larger project.
MOST_EXPERIMENTS_WITH_SPREAD = 100
HELP = {
    # From every worker.
    "worker_info": "Always 1.",
    "shards": "Shards that the project has.",
    "shard_info": "1 for each shard that the project has, owned or not.",
    "restarts_total": "Times this worker dropped its memory and recovered.",
    "retention_seconds": "Retention of the outcomes topic. Absent if unlimited.",
    "wait_seconds": (
        "How long a shard, or the worker itself, has been held up, by reason. Absent if it is not."
    ),
    # From a shard's owner.
    "shard_live": "1 for a shard that this worker runs, 0 for one that it is recovering.",
    "period": "The open period.",
    "enrolled": "Individuals now on each arm.",
    "enrolled_share": "Share of the shard's individuals now on each arm.",
    "events_total": "Events of the outcomes topic since the experiment began, by fate.",
    "outside_total": "Those with the fate outside, by cause.",
    "misexposed_total": "Those with the fate outside that named an arm other than the default.",
    "entries_rejected_total": "Those with the fate rejected because of this experiment's own value or arm.",
    "records_total": "Events of the outcomes topic since the project began.",
    "rejections_total": "Rejected events, entries and commands since the project began, by reason.",
    "rejected_total": "The sum of rejections_total, which is there before the first rejection too.",
    "lag_records": "Offsets of the outcomes topic not yet applied.",
    "lag_seconds": "Age of the newest applied outcome while more are waiting, else 0.",
    "close_duration_seconds": "Time that the last close took.",
    "checkpoint_age_seconds": "Age of the oldest change that Redis does not hold yet, else 0.",
    "recovery_point_timestamp_seconds": (
        "About how far back in the outcomes a recovery from Kafka would read."
    ),
    "snapshot_duration_seconds": "Time that this worker's last snapshot of the shard took, else 0.",
    # From the owner of shard 0, for each experiment as a whole.
    "paused": "1 while the experiment is paused.",
    "off": "1 while the experiment is switched off.",
    "traffic": "Share of eligible individuals who may enter the experiment.",
    "ended": "1 once the experiment has ended.",
    "last_boundary_timestamp_seconds": "Time of the last boundary, or of the experiment's start.",
    "next_boundary_timestamp_seconds": "The schedule's first tick after the last boundary.",
    # The same, for an experiment with a holdout, once a close has been checked.
    "verdict": "1 if the policy helped, -1 if it did worse than a single arm, and 0 if that cannot be said.",
    "verdict_period": "The last period that the verdict, the lift and the guardrails cover.",
    "verdict_wait_seconds": "How long a close has waited to be checked. Absent if none is waiting.",
    "lift": "The policy minus each holdout arm, in what the verdict is on.",
    "lift_low": "The lower end of the lift's 95% interval.",
    "lift_high": "The upper end of the lift's 95% interval.",
    "guardrail_state": "-1 if the guardrail shows harm, 1 if it shows none, and 0 if a group is too small.",
    # The same, about the last closed period.
    "mean_response": "Mean response on each arm. Individuals are sorted into arms, so it is not an effect.",
    "ranked": "Individuals ranked.",
    "ranked_on_arm": "Ranked individuals who were on each arm.",
    "ranked_share": "Share of the ranked who were on each arm.",
    "ranked_expected": "Sum of the ranked individuals' probabilities of each arm.",
    "ranked_variance": "Variance of ranked_on_arm that the draws alone would cause.",
    "switch_rate": "Share of the ranked who switched arm.",
    "switch_back_rate": "Share of the ranked who went straight back to the arm they had just left.",
    "caliper_holds": "Ranked individuals whose probability the caliper changed.",
    "tied_share": "Share of the ranked whose response tied with another.",
    "probability_spread": "Share of the ranked whose new probability of each arm is in each band.",
}


class WorkerCollector(Collector):
    """Reads committed state at each scrape, so figures survive restarts and a standby adds none."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._version = worker, version("stream-rita")

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        # What belongs to no experiment has the project's name in both labels, as the short form expects.
        project = dict.fromkeys(("project", "experiment"), self._worker.config.name)
        for name, value, labels in self._samples():
            if name not in families:
                kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                families[name] = kind(PREFIX + name, HELP[name])
            families[name].add_sample(PREFIX + name, project | labels, value)
        yield from families.values()

    def _samples(self) -> Iterator[Sample]:
        worker = self._worker
        yield "worker_info", 1, {"version": self._version}
        yield "shards", worker.config.shards, {}
        for number in range(worker.config.shards):
            yield "shard_info", 1, {"shard": str(number)}
        yield "restarts_total", worker.restarts, {}
        if worker.retention_s is not None:
            yield "retention_seconds", worker.retention_s, {}
        yield from _of_waits(worker.waits, {})
        for runner in worker.runners:
            shard, gauges = {"shard": str(runner.number)}, runner.gauges
            yield from _of_waits(runner.waits, shard)
            yield "shard_live", gauges is not None, shard
            if gauges:
                yield from ((name, value, shard | labels) for name, value, labels in _of_shard(gauges))
                yield from _of_experiments(gauges.state, shard, worker.guard)


def _of_waits(waits: Waits, labels: dict[str, str]) -> Iterator[Sample]:
    for reason, seconds in waits.seconds().items():
        if seconds >= _NOTABLE_WAIT_S:
            yield "wait_seconds", seconds, labels | {"reason": reason}


def _of_experiments(state: ShardState, shard: dict[str, str], guard: Guard) -> Iterator[Sample]:
    for lifecycle in state.timeline.live:
        named = {"experiment": lifecycle.name}
        yield from (
            (name, value, named | shard | labels) for name, value, labels in _of_part(state, lifecycle)
        )
        if shard["shard"] == "0":
            whole = (*_of_experiment(state, lifecycle), *guard.samples(lifecycle.name))
            yield from ((name, value, named | labels) for name, value, labels in whole)


def _of_experiment(state: ShardState, lifecycle: Lifecycle) -> Iterator[Sample]:
    timeline = state.timeline
    yield "paused", lifecycle.paused, {}
    yield "ended", lifecycle.ended is not None, {}
    yield "off", lifecycle.is_off, {}
    yield "traffic", lifecycle.experiment.traffic, {}
    if boundary_s := max(lifecycle.boundary_s or 0, lifecycle.began_s or timeline.began_s or 0):
        yield "last_boundary_timestamp_seconds", boundary_s, {}
        if timeline.schedule_of(lifecycle):
            yield "next_boundary_timestamp_seconds", next_tick_s(timeline, lifecycle), {}
    if summary := state.experiments[lifecycle.name].summary:
        yield from _of_period(summary)
        if summary.ranked and len(state.experiments) <= MOST_EXPERIMENTS_WITH_SPREAD:
            yield from _of_spread(summary)


def _of_part(state: ShardState, lifecycle: Lifecycle) -> Iterator[Sample]:
    own = state.experiments[lifecycle.name]
    yield "period", lifecycle.period, {}
    for arm, count in zip(
        lifecycle.experiment.arms, map(own.on_arm.__getitem__, lifecycle.offered), strict=True
    ):
        yield "enrolled", count, {"arm": arm}
        if any(own.on_arm):
            yield "enrolled_share", count / sum(own.on_arm), {"arm": arm}
    for fate, count in listed_fates(Counter(state.fates(lifecycle.name))).items():
        yield "events_total", count, {"fate": fate}
    for cause, count in own.outside.items():
        yield "outside_total", count, {"cause": cause}
    yield "misexposed_total", own.misexposed, {}
    yield "entries_rejected_total", own.events.get("rejected", 0), {}


def _of_shard(gauges: Gauges) -> Iterator[Sample]:
    state, now_s = gauges.state, time.time()
    yield "records_total", state.records, {}
    yield "rejected_total", sum(state.rejections.values()), {}
    for reason, count in state.rejections.items():
        yield "rejections_total", count, {"reason": reason}
    yield "lag_records", gauges.lag_records, {}
    yield "lag_seconds", gauges.lag_s, {}
    if gauges.close_duration_s is not None:
        yield "close_duration_seconds", gauges.close_duration_s, {}
    yield "checkpoint_age_seconds", max(now_s - (gauges.unsaved_since_s or now_s), 0), {}
    yield "snapshot_duration_seconds", gauges.snapshot_duration_s, {}
    # A time and not an age, so that its last value still serves when no worker is left to report.
    yield "recovery_point_timestamp_seconds", gauges.recovery_point_s or now_s - gauges.lag_s, {}


def _of_period(summary: Summary) -> Iterator[Sample]:
    ranked = summary.ranked
    yield "ranked", ranked, {}
    for name, arm in summary.arms.items():
        if arm.mean_response is not None:
            yield "mean_response", arm.mean_response, {"arm": name}
    if not ranked:
        return
    yield "switch_rate", summary.switched / ranked, {}
    yield "switch_back_rate", summary.switched_back / ranked, {}
    yield "caliper_holds", summary.caliper_holds, {}
    yield "tied_share", summary.tied / ranked, {}
    for name, arm in summary.arms.items():
        yield "ranked_on_arm", arm.count, {"arm": name}
        yield "ranked_share", arm.count / ranked, {"arm": name}
        yield "ranked_expected", arm.expected, {"arm": name}
        yield "ranked_variance", arm.variance, {"arm": name}


def _of_spread(summary: Summary) -> Iterator[Sample]:
    for name, arm in summary.arms.items():
        for band, count in enumerate(arm.probability_spread):
            edges = f"{band / PROBABILITY_BINS:.1f}-{(band + 1) / PROBABILITY_BINS:.1f}"
            yield "probability_spread", count / summary.ranked, {"arm": name, "band": edges}
