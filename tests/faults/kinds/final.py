"""Faults that end a trial, because they stop the workers or delete the input."""

import time
from contextlib import contextmanager

from confluent_kafka import TopicPartition
from confluent_kafka.admin import NewTopic

from tests.faults.checking import assert_stops, stored_records
from tests.faults.kinds import fault, without_relays
from tests.faults.kinds.snapshots import lose_workers_and_redis, wait_for_snapshots
from tests.faults.kinds.upstream import add_to_outcomes
from tests.faults.trial import freeze, thaw


def published(trial):
    return [len(trial.live.messages(topic)) for topic in ("decisions", "periods")]


@contextmanager
def stopping_everyone(trial, cause, remedy):
    """The workers stop, so does one started afterwards, and nothing more is published."""
    trial.wait_until_ready()
    before = published(trial)
    yield
    for worker in trial.workers:
        assert_stops(worker, cause, remedy)
    assert_stops(trial.live.worker(), cause, remedy)
    assert published(trial) == before
    trial.assert_clean_logs()


def recreate(trial, topic):
    log, name = trial.live.connection.log, f"{trial.live.name}.{topic}"
    partitions = log.describe()[topic].partitions
    with stopping_everyone(trial, f"{name} was deleted or recreated", "stream-rita destroy"):
        log.admin.delete_topics([name])[name].result()
        log.admin.create_topics([NewTopic(name, partitions)])[name].result()
        if trial.rng.random() < 0.5:
            trial.live.empty_redis()


@fault(2, without_relays, final=True)
def recreate_outcomes(trial):
    recreate(trial, "outcomes")


@fault(2, without_relays, final=True)
def recreate_control(trial):
    recreate(trial, "control")


@fault(2, without_relays, final=True)
def recreate_journal(trial):
    recreate(trial, "journal")


def age_out(trial):
    log = trial.live.connection.log
    ends = log.ends("outcomes", range(log.describe()["outcomes"].partitions))
    asked = [TopicPartition(f"{trial.live.name}.outcomes", *end) for end in ends.items()]
    for answer in log.admin.delete_records(asked).values():
        answer.result()


@fault(2, without_relays, final=True)
def unread_input_ages_out(trial):
    with stopping_everyone(trial, "aged out", "--skip-lost"):
        for worker in trial.workers:
            freeze(worker)
        time.sleep(1)  # The broker answers the fetches that were waiting.
        trial.send(trial.events(200))
        trial.boundary()
        age_out(trial)
        for worker in trial.workers:
            thaw(worker)
    trial.workers[:] = [skipping := trial.live.start("worker", "--skip-lost")]  # The remedy works.
    trial.wait_for_summaries()
    assert "Going on without outcomes that aged out unread." in skipping.log


@fault(2, without_relays, final=True)
def old_input_ages_out_and_redis_is_lost(trial):
    """The workers recover from their snapshots. It is final because the comparison needs the input."""
    wait_for_snapshots(trial)
    before = stored_records(trial.live), published(trial)
    age_out(trial)
    lose_workers_and_redis(trial)
    trial.staff()
    trial.wait_for_checkpoints(trial.sent)
    assert (stored_records(trial.live), published(trial)) == before
    trial.recover()
    trial.assert_clean_logs()


@fault(2, lambda setup: setup.shards > 1 and not setup.relays, final=True)
def partitions_break_the_shards(trial):
    with stopping_everyone(trial, "shards cannot share evenly", "Add partitions until there are"):
        add_to_outcomes(trial, 1)
    add_to_outcomes(trial, trial.setup.shards - 1)  # The remedy works.
    trial.workers.clear()
    trial.check()
