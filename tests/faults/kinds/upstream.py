"""What an app's transactions, and added partitions, do to `.outcomes`.

They run without a relay. A trial's boundary waits for its relay, which would wait for the app's transaction.
"""

import json
import time

from confluent_kafka import Producer
from confluent_kafka.admin import NewPartitions

from tests.faults.kinds import fault, without_relays
from tests.faults.trial import LIVE, PATIENCE_S


def upstream_transaction(trial):
    """A producer with events in every partition, and its transaction still open."""
    ours = {"transactional.id": f"{trial.live.name}.app", "partitioner": "murmur2_random", "log_level": 0}
    producer = Producer(trial.live.client_settings() | ours | {"transaction.timeout.ms": 300_000})
    producer.list_topics(f"{trial.live.name}.outcomes", PATIENCE_S)
    producer.init_transactions(PATIENCE_S)
    producer.begin_transaction()
    with trial.sending:
        events = trial.events(200)
        for event in events:
            producer.produce(f"{trial.live.name}.outcomes", json.dumps(event), event["individual"])
        assert producer.flush(PATIENCE_S) == 0
        time.sleep(0.002)
    return producer, len(events)


@fault(8, without_relays)
def upstream_aborts(trial):
    producer, _ = upstream_transaction(trial)
    trial.boundary()
    producer.abort_transaction(PATIENCE_S)


@fault(8, without_relays)
def upstream_stays_open_across_a_boundary(trial):
    producer, count = upstream_transaction(trial)
    trial.boundary()
    trial.stop(trial.worker_that(LIVE, trial.any_shard()))
    trial.staff()
    trial.wait_until_ready()
    assert (
        sum(each["experiment"] == trial.live.name for each in trial.live.read("periods"))
        == trial.boundaries - 1
    )
    producer.commit_transaction(PATIENCE_S)
    with trial.sending:
        trial.sent += count


def add_to_outcomes(trial, count):
    log, name = trial.live.connection.log, f"{trial.live.name}.outcomes"
    total = log.describe()["outcomes"].partitions + count
    log.admin.create_partitions([NewPartitions(name, total)])[name].result()
    return total


@fault(6, without_relays)
def add_partitions(trial):
    """The boundary follows at once, before a worker would look for new partitions of its own accord."""
    log = trial.live.connection.log
    with trial.sending:
        trial.wait_for_checkpoints(trial.sent)  # Keys move, and Kafka keeps no order between partitions.
        total = add_to_outcomes(trial, trial.setup.shards)
        trial.wait_until(lambda: log.ends("outcomes", range(total)), "the new partitions have leaders")
        trial.live.reconnect()
        trial.send(trial.events(400))
        trial.boundary()
