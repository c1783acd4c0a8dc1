"""The real worker, on real Kafka and Redis, against the independent reference."""

import json
from dataclasses import replace
from itertools import groupby

import pytest
from confluent_kafka import Producer

from tests.support import reference, streams
from tests.support.reference import Boundary, Event


def send_log(experiment, log, after_boundary=lambda: None):
    """Returns the log with the brokers' timestamps, which date the outcomes that have no `time`."""
    experiment.connection.prepare()
    producer, stamped = Producer(experiment.client_settings() | {"enable.idempotence": True}), list(log)

    def stamp(position):
        def note(error, message):
            assert error is None
            stamped[position] = replace(log[position], timestamp_ms=message.timestamp()[1])

        return note

    for is_event, entries in groupby(enumerate(log), lambda item: isinstance(item[1], Event)):
        for position, entry in entries:
            topic, key = ("outcomes", entry.key) if is_event else ("control", None)
            producer.produce(f"{experiment.name}.{topic}", entry.value, key, on_delivery=stamp(position))
        assert producer.flush(60) == 0
        experiment.send([])  # Waits out the millisecond.
        if not is_event:
            after_boundary()
    return stamped


def check_against_reference(experiment, log):
    periods = len({entry.time_ms for entry in log if isinstance(entry, Boundary) and entry.time_ms})
    summaries = experiment.summaries(periods)
    (header,) = experiment.checkpointed(periods, records=sum(isinstance(entry, Event) for entry in log))
    decisions, fates = experiment.read("decisions"), header.state.fates(experiment.name)
    assert len(experiment.read("rejected")) == fates.get("rejected", 0)
    return reference.check(experiment.settings, log, decisions, summaries, fates)


@pytest.mark.parametrize("seed", range(3))
def test_random_streams_agree_with_the_reference(live, seed):
    settings = streams.random_settings(seed)
    del settings["name"]
    experiment = live(**settings)
    experiment.worker()
    checked = check_against_reference(experiment, send_log(experiment, streams.random_log(seed, periods=15)))
    assert checked.reasons["policy"] > 20
    assert checked.fates["rejected"] >= len(streams.BAD_RECORDS)


@pytest.mark.parametrize("read", [streams.algebra_by_day, streams.quizzes_by_week])
def test_real_logs_agree_with_the_reference(live, shared_data, read):
    experiment, log = live(), read(shared_data)
    experiment.worker()
    checked = check_against_reference(experiment, send_log(experiment, log))
    assert checked.fates == {"applied": sum(isinstance(entry, Event) for entry in log)}


def test_sixty_periods_of_backlog_give_the_decisions_that_they_give_live(live):
    log = streams.random_log(7, periods=60, events_per_period=60, forget=False)
    backlog, current = live(salt="same"), live(salt="same")
    send_log(backlog, log)
    backlog.worker()
    current.worker().ready()
    closed = iter(range(1, 61))
    send_log(current, log, after_boundary=lambda: current.checkpointed(next(closed)))

    assert len(backlog.summaries(60)) == len(current.summaries(60)) == 60
    assert backlog.decisions() == current.decisions()
    assert sum(map(len, current.decisions().values())) > 500


def outcomes(period, count=200):
    return [{"individual": f"u{n}", "value": (n * 37 + period * 11) % 101} for n in range(count)]


def test_it_carries_on_after_a_kill_and_after_redis_is_emptied(live):
    calm, troubled = live(salt="same"), live(salt="same")
    calm.worker()
    worker = troubled.worker()

    def restart(and_empty_redis):
        nonlocal worker
        worker.kill()
        if and_empty_redis:
            troubled.empty_redis()
        worker = troubled.worker()

    faults = [lambda: restart(False), troubled.empty_redis, lambda: restart(True), lambda: None]
    for period, fault in enumerate(faults, 1):
        for experiment in (calm, troubled):
            experiment.send(outcomes(period, 100 * period))
        troubled.checkpointed(period - 1, records=sum(range(period + 1)) * 100)
        fault()
        for experiment in (calm, troubled):
            experiment.boundary()

    for experiment in (calm, troubled):
        experiment.checkpointed(4)
    assert troubled.decisions() == calm.decisions()
    assert [decision["period"] for decision in troubled.decisions()["u0"]] == [1, 2, 3, 4, 5]
    shown = [each.run("show", "u7", "--json").stdout.replace(each.name, "NAME") for each in (troubled, calm)]
    assert shown[0] == shown[1]


def test_a_standby_adds_nothing_until_the_owner_leaves(live):
    experiment = live()
    owner = experiment.worker().ready()
    standby = experiment.worker().ready()
    experiment.send(outcomes(1))
    experiment.boundary()
    experiment.summaries(1)
    assert (owner.metric("rita_shard_live"), standby.metric("rita_shard_live")) == ([1], [])

    assert owner.stop() == 0
    experiment.send(outcomes(2))
    experiment.boundary()
    assert [summary["ranked"] for summary in experiment.summaries(2)] == [200, 200]
    assert {len(decisions) for decisions in experiment.decisions().values()} == {3}


def test_outcomes_without_keys_meet_in_one_state(live):
    experiment = live(measure="sum", tables={"kafka": {"sticky.partitioning.linger.ms": 0}})
    experiment.worker()
    experiment.send([{"individual": 42 if n % 2 else "42", "value": 1} for n in range(400)], keyed=False)
    experiment.boundary()
    experiment.summaries(1)
    assert len({message.partition() for message in experiment.messages("outcomes")}) > 1
    enrolled, decided = experiment.read("decisions")
    assert (enrolled["reason"], decided["previous"]["response"]) == ("enrolled", 400)


def test_a_rejection_says_where_the_record_is_and_what_to_send(live):
    experiment = live(range=[0, 1])
    experiment.worker()
    experiment.send([{"individual": "u1", "value": 2}])
    experiment.boundary(period=9)
    experiment.boundary()
    experiment.summaries(1)
    (sent,), (outcome, command) = experiment.messages("outcomes"), experiment.read("rejected")
    assert outcome == {
        "reason": "out_of_range",
        "detail": "`value` is outside the range; send a number from 0 to 1",
        "topic": f"{experiment.name}.outcomes",
        "partition": sent.partition(),
        "offset": 0,
        "original": sent.value().decode(),
    }
    assert (command["reason"], json.loads(command["original"])["period"]) == ("future_period", 9)


def test_a_changed_setting_holds_from_the_next_boundary(live):
    experiment = live()
    worker = experiment.worker()
    experiment.send(outcomes(1))
    experiment.boundary()
    experiment.summaries(1)
    worker.stop()
    experiment.worker(config=experiment.config_file(bounds=[0.3, 0.7])).ready()
    assert experiment.json("status")["coming_settings"]["bounds"] == [0.3, 0.7]
    experiment.send(outcomes(2))
    experiment.boundary()
    assert [summary["settings"]["bounds"] for summary in experiment.summaries(2)] == [
        [0.05, 0.95],
        [0.3, 0.7],
    ]
    highest = [
        max(d["probability"] for d in experiment.read("decisions") if d["period"] == p) for p in (2, 3)
    ]
    assert highest == [0.95, 0.7]


def test_metrics_say_what_the_decisions_say(live):
    experiment = live(caliper=0.05)
    worker = experiment.worker()
    for period in (1, 2):
        experiment.send([*outcomes(period), b"not json"])
        experiment.boundary()
    experiment.checkpointed(2)
    histories = experiment.decisions().values()
    last = [history[-1] for history in histories]

    def share(of):
        return [pytest.approx(sum(of) / 200)]

    assert worker.metric("rita_enrolled_share", arm="A") == share(d["arm"] == "A" for d in last)
    assert worker.metric("rita_ranked_share", arm="A") == share(d["previous"]["arm"] == "A" for d in last)
    assert worker.metric("rita_switch_rate") == share(d["switched"] for d in last)
    assert worker.metric("rita_switch_back_rate") == share(
        h[1]["switched"] and h[2]["switched"] for h in histories
    )
    assert worker.metric("rita_caliper_holds") == [sum(d["reason"] == "caliper" for d in last)] != [0]
    assert worker.metric("rita_probability_spread", arm="A", band="0.9-1.0") == share(
        d["probabilities"]["A"] >= 0.9 for d in last
    )
    assert worker.metric("rita_events_total", fate="applied") == [400]
    assert worker.metric("rita_events_total", fate="rejected") == [2]
    assert worker.metric("rita_close_duration_seconds")[0] > 0
    experiment.wait_until(
        lambda: worker.metric("rita_lag_records") == worker.metric("rita_checkpoint_age_seconds") == [0]
    )
    assert "u1" not in worker.get("/metrics")[1]
