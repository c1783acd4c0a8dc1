"""Faults that a worker on real servers must mend, stop at, or show."""

import threading
from contextlib import contextmanager

import pytest
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource, ResourceType

from stream_rita.backends.partitioning import shard_of
from tests.support.live import PATIENCE_S, changed_program

NAMES = [f"u{number}" for number in range(40)]
# Leaves the first snapshot as the only one, so that a recovery has the whole journal to repeat.
NO_MORE_SNAPSHOTS = "from stream_rita.worker import snapshots; snapshots.IDLE_AFTER_S = 1e9"
OTHER_RULES = {
    "a close": "from stream_rita.core.policies import rita; rita.UNTRIED_RANK = 0.9",
    "a first arm": (
        "from stream_rita.core import draws; draw = draws.draw_arms\n"
        "draws.draw_arms = lambda *given: 1 - draw(*given)"
    ),
    "a command": (
        "from stream_rita.core.experiment.part import ExperimentPart; put = ExperimentPart.put\n"
        "ExperimentPart.put = lambda self, slots, arms, *rest: put(self, slots, 1 - arms, *rest)"
    ),
}
# Holds some shards in their recovery while the file exists.
HELD_UP = """
import os, time
from stream_rita.worker.runner import Runner
recover = Runner._recover
def held_up(self, loaded):
    while self.number in {shards} and os.path.exists({path!r}):
        time.sleep(0.02)
        yield
    yield from recover(self, loaded)
Runner._recover = held_up
"""


def outcomes(names=NAMES):
    return [{"individual": name, "value": at % 7} for at, name in enumerate(names)]


@pytest.mark.parametrize("decided_by", OTHER_RULES)
def test_other_rules_stop_a_recovery_before_redis_is_written(live, decided_by):
    experiment = live(min_ranked=2)
    worker = experiment.worker(program=changed_program(NO_MORE_SNAPSHOTS)).ready()
    experiment.wait_until(lambda: "Wrote a snapshot" in worker.log)
    experiment.send(outcomes())
    if decided_by == "a close":
        for _ in range(2):  # An arm that was never tried matters from the second ranking on.
            experiment.boundary()
            experiment.send(outcomes())
    elif decided_by == "a command":
        experiment.command("override", individual="u1", arm="B")
    count = {"a close": 120, "a first arm": 40, "a command": 41}[decided_by]
    experiment.wait_until(lambda: len(experiment.read("decisions")) == count)
    worker.kill()
    experiment.empty_redis()

    changed = experiment.worker(program=changed_program(OTHER_RULES[decided_by]))
    assert changed.process.wait(PATIENCE_S) == 1
    assert "gives other decisions than were published" in changed.log and "Traceback" not in changed.log
    assert not experiment.redis_bytes() and len(experiment.read("decisions")) == count


def alter(experiment, topic, settings):
    """None removes a setting from the topic."""
    entries = [
        ConfigEntry(key, value, incremental_operation=AlterConfigOpType["SET" if value else "DELETE"])
        for key, value in settings.items()
    ]
    resource = ConfigResource(ResourceType.TOPIC, f"{experiment.name}.{topic}", incremental_configs=entries)
    experiment.connection.log.admin.incremental_alter_configs([resource])[resource].result()


def test_topic_settings_that_change_under_a_worker_are_mended_and_nothing_is_miscounted(live):
    experiment = live(tables={"schedule": {"cron": "* * * * * *"}})
    worker, topics, sent = experiment.worker().ready(), experiment.connection.topics, len(NAMES)
    experiment.send(outcomes())
    wanted, damage = topics.settings(), {"message.timestamp.type": None, "retention.ms": "3600000"}
    for topic in ("outcomes", "control"):
        alter(experiment, topic, damage)
    for topic in ("outcomes", "journal", "snapshots", "history"):
        alter(experiment, topic, {"cleanup.policy": "compact"})

    def send_until_mended():
        nonlocal sent
        experiment.send(outcomes())
        sent += len(NAMES)
        return "Changed a topic's settings" in worker.log and topics.settings() == wanted

    experiment.wait_until(send_until_mended)
    experiment.summaries(len(experiment.read("periods")) + 2)
    (header,) = experiment.checkpointed(records=sent)
    assert header.state.fates(experiment.name) == {"applied": sent}


@contextmanager
def watching(worker):
    """Collects the statuses that /readyz gives meanwhile."""
    answers, done = set(), threading.Event()

    def ask():
        while not done.wait(0.01):
            answers.add(worker.get("/readyz")[0])
        answers.add(worker.get("/readyz")[0])

    (thread := threading.Thread(target=ask)).start()
    try:
        yield answers
    finally:
        done.set()
        thread.join()


def test_a_worker_is_unready_until_it_has_recovered_and_a_shard_says_what_it_waits_for(live, tmp_path):
    experiment, hold = live(shards=2), tmp_path / "hold"
    hold.touch()
    first = experiment.worker(program=changed_program(HELD_UP.format(shards=[1], path=str(hold))))
    with watching(first) as answers:
        experiment.send(outcomes())
        experiment.boundary()
        experiment.send(outcomes([name for name in NAMES if shard_of(name, 2) == 0][:10] * 50))
        experiment.wait_until(lambda: "Waiting for the ballot of period 1 from shard 1" in first.log)
        assert first.metric("rita_wait_seconds", shard="0", reason="ballot")[0] >= 5
        assert first.metric("rita_lag_records", shard="0") == [500]
    assert answers - {0} == {503}
    hold.unlink()
    experiment.checkpointed(1, 540)
    assert not first.ready().metric("rita_wait_seconds", reason="ballot")

    # A newcomer has no shard in the first round of a rebalance, and must not pass for a standby.
    hold.touch()
    second = experiment.worker(program=changed_program(HELD_UP.format(shards=[0, 1], path=str(hold))))
    with watching(second) as answers:
        experiment.wait_until(lambda: second.metric("rita_shard_live") == [0])
    assert answers - {0} == {503}
    hold.unlink()
    assert second.ready().metric("rita_shard_live") == [1]
