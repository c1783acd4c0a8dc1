"""Shards and workers change where the work is done, and nothing else."""

import json

from stream_rita.backends.partitioning import shard_of
from tests.faults.checking import assert_fault_free
from tests.support.streams import random_log


def test_any_count_of_shards_and_workers_decides_alike(live):
    layouts = [(1, 1), (2, 3), (4, 1), (4, 3)]
    experiments = [live(salt="one", measure="level", shards=shards) for shards, _ in layouts]
    workers = [e.worker() for e, (_, count) in zip(experiments, layouts, strict=True) for _ in range(count)]
    for worker in workers:
        worker.ready()

    for experiment in experiments:
        for period in range(4):
            log = random_log(period, individuals=400, periods=1, events_per_period=1500, forget=False)
            events = [json.loads(entry.value) for entry in log if getattr(entry, "key", None)]
            # The brokers date each experiment's records differently, which a `time` would bring into play.
            experiment.send([event | {"time": None} for event in events])
            experiment.send([{"individual": f"u{n}", "value": n * period % 17} for n in range(400)])
            experiment.boundary()

    runs = [assert_fault_free(experiment) for experiment in experiments]
    assert sum(summary["switched"] for summary in runs[0].summaries) > 100
    first, *others = (experiment.decisions() for experiment in experiments)
    assert all(decisions == first for decisions in others)


def test_a_misplaced_record_is_rejected_and_makes_no_second_state(live):
    experiment, names = live(shards=2), [f"u{number}" for number in range(100)]
    experiment.worker().ready()
    experiment.send([{"individual": name, "value": 1} for name in names])
    # Each of these is sent under a key that belongs to the other shard.
    keys = {1 - shard_of(name, 2): name for name in names}
    for name in names:
        record = json.dumps({"individual": name, "value": 100}).encode()
        experiment.connection.sender.send("outcomes", [keys[shard_of(name, 2)]], [record])
    experiment.connection.sender.flush()
    experiment.boundary()

    (summary,) = experiment.summaries(1)
    assert (summary["enrolled"], summary["events"]["rejected"]) == (100, 100)
    assert [rejection["reason"] for rejection in experiment.read("rejected")] == ["wrong_partition"] * 100
    histories = experiment.decisions().values()
    assert [(len(history), history[-1]["previous"]["response"]) for history in histories] == [(2, 1)] * 100
