"""Brokers that stop or crash."""

from stream_rita.backends.kafka import KafkaLog
from tests.faults.kinds import fault
from tests.faults.trial import PATIENCE_S, thaw


def crash_a_broker(trial, crash):
    """In the middle of a transaction."""
    owner = trial.rng.choice([trial.catch_closing, trial.catch_ingesting])(trial.any_shard())
    crash()
    thaw(owner)


@fault(3, lambda setup: setup.brokers == 1)
def restart_the_broker(trial):
    crash_a_broker(trial, trial.brokers[0].process.terminate)
    trial.brokers[0].stop()
    trial.brokers[0].start()


@fault(3, lambda setup: setup.brokers == 1)
def kill_the_broker(trial):
    crash_a_broker(trial, trial.brokers[0].kill)
    trial.brokers[0].start()


@fault(3, lambda setup: setup.brokers == 3)
def lose_one_broker_of_three(trial):
    def all_in_sync():
        topics = trial.live.connection.log.admin.list_topics(timeout=PATIENCE_S).topics.values()
        return all(len(partition.isrs) == 3 for topic in topics for partition in topic.partitions.values())

    log = KafkaLog(trial.live.connection.config)  # It sends its requests to the broker that is lost.
    broker = trial.brokers[log.admin.list_topics(timeout=PATIENCE_S).controller_id]
    trial.wait_until(trial.live.connection.log.workers, "the group's coordinator answers")
    crash_a_broker(trial, broker.kill)
    trial.recover()  # On the two that are left.
    trial.wait_until(log.describe, "a client has moved to another broker")
    trial.wait_until_ready()
    trial.wait_until(trial.live.connection.log.workers, "the group's new coordinator answers")
    broker.start()
    trial.wait_until(all_in_sync, "the broker has caught up")
