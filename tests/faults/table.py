"""Every fault. The quick set and the soak both draw from `FAULTS`.

A fault takes a `Trial` that is running under load. After it, the trial must close a period and checkpoint.
"""

import json
import signal
import time
from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple

from confluent_kafka import Producer, TopicPartition
from confluent_kafka.admin import NewPartitions, NewTopic

from stream_rita import Client
from stream_rita.backends.redis.store import keys_of
from stream_rita.backends.snapshots import latest_trailer
from stream_rita.local.server import HOST
from tests.faults.checking import stored_records
from tests.faults.trial import ATTEMPTS, LIVE, PATIENCE_S, RECOVERING, freeze, state_of, thaw
from tests.support.sentinel import is_linked
from tests.support.servers import back_up, restore, send


class Fault(NamedTuple):
    inject: Callable
    fits: Callable  # Says whether a `Setup` allows it.
    weight: int  # Its share of the soak. Slow ones have less.
    final: bool  # It must stop the workers, so it comes after the comparison.


FAULTS = {}


def fault(weight, fits=lambda setup: True, final=False):
    def enter(inject):
        FAULTS[inject.__name__] = Fault(inject, fits, weight, final)
        return inject

    return enter


def suffer(trial, names, on_survived=lambda name: None):
    """Injects these faults in turn, and checks the experiment against a run without them."""
    for name in names:
        assert FAULTS[name].fits(trial.setup), name
        if FAULTS[name].final:
            trial.check()
        FAULTS[name].inject(trial)
        if not FAULTS[name].final:
            trial.recover()
        on_survived(name)
    if not FAULTS[names[-1]].final:
        trial.check()


# Workers


@fault(16)
def kill_while_ingesting(trial):
    trial.kill(trial.catch_ingesting(trial.any_shard()))


@fault(16)
def kill_while_closing(trial):
    trial.kill(trial.catch_closing(trial.any_shard()))


@fault(10)
def kill_while_staging_a_checkpoint(trial):
    trial.kill(trial.catch_checkpointing(trial.any_shard(), sealed=False))


@fault(10)
def kill_while_folding_a_checkpoint(trial):
    trial.kill(trial.catch_checkpointing(trial.any_shard(), sealed=True))


@fault(6)
def kill_while_writing_a_snapshot(trial):
    shard = trial.any_shard()
    with trial.sending:
        trial.kill(trial.catch_snapshotting(shard))
    trial.live.connection.stores[shard].delete()  # The successor must then start from a snapshot.


@fault(12)
def kill_while_recovering(trial):
    shard, delay_s = trial.any_shard(), trial.rng.uniform(0, 0.4)
    for _ in range(ATTEMPTS):
        owner = trial.worker_that(LIVE, shard)
        trial.start_worker()
        trial.stop(owner)
        if trial.rng.random() < 0.5:  # The heir must then recover from Kafka.
            trial.live.connection.stores[shard].delete()
        trial.wait_until(
            lambda: any(state_of(w, shard) in (RECOVERING, LIVE) for w in trial.workers), "an heir"
        )
        time.sleep(delay_s)
        for heir in [worker for worker in trial.workers if state_of(worker, shard) == RECOVERING]:
            trial.kill(heir)
            if state_of(heir, shard) == RECOVERING:
                return
        trial.staff()
        delay_s /= 3
    raise AssertionError(f"recovery was missed {ATTEMPTS} times")


def sleep_through_a_takeover(trial, catch):
    shard = trial.any_shard()
    if len(trial.workers) == 1:
        trial.start_worker()
    zombie = catch(shard)
    trial.worker_that(LIVE, shard, besides=zombie)
    trial.close_period()
    said = len(zombie.log)
    thaw(zombie)
    trial.wait_until(lambda: "Leaving a shard." in zombie.log[said:], "the zombie gives up its shard")
    trial.wait_until_ready()


@fault(8)
def freeze_while_ingesting(trial):
    sleep_through_a_takeover(trial, trial.catch_ingesting)


@fault(8)
def freeze_while_closing(trial):
    sleep_through_a_takeover(trial, trial.catch_closing)


@fault(8)
def freeze_while_checkpointing(trial):
    sealed = trial.rng.random() < 0.5
    sleep_through_a_takeover(trial, lambda shard: trial.catch_checkpointing(shard, sealed))


@fault(12)
def leave_mid_close(trial):
    trial.stop(trial.catch_closing(trial.any_shard()))


@fault(12)
def join_mid_close(trial):
    newcomer = trial.live.worker()
    trial.wait_until(lambda: "Serving metrics." in newcomer.log, "the newcomer has loaded")
    freeze(newcomer)
    owner = trial.catch_closing(trial.any_shard())
    trial.workers.append(newcomer)
    thaw(newcomer)
    log = trial.live.connection.log
    trial.wait_until(
        lambda: len(log.workers()) >= len(trial.workers) or newcomer.get("/readyz")[0] == 200, "it joins"
    )
    thaw(owner)
    trial.wait_for_summaries()
    trial.wait_until_ready()


@fault(6, lambda setup: not setup.project)
def worker_with_another_caliper(trial):
    caliper = round(trial.rng.uniform(0.1, 0.3), 6)
    trial.wait_until_ready()
    newcomer = trial.start_worker(config=trial.live.config_file(caliper=caliper))
    trial.wait_until(lambda: newcomer.get("/readyz")[0] == 200, "the newcomer is ready")
    trial.close_period()
    before, after = (summary["settings"]["caliper"] for summary in trial.live.read("periods")[-2:])
    assert before != caliper == after


@fault(6)
def worker_with_another_fixed_setting(trial):
    change = trial.rng.choice([{"salt": "another"}, {"holdout": 0.5}])
    stranger = trial.live.worker(config=trial.live.config_file(**change))
    assert_stops(stranger, f"A fixed setting has changed: {next(iter(change))}", "Put it back")


# Changing a project


@fault(8, lambda setup: setup.project)
def change_the_project(trial):
    """The change is recorded while a close is half done, and a successor meets both."""
    owner = trial.catch_closing(trial.any_shard())
    with trial.sending:
        trial.changes.apply_next()
    trial.kill(owner)


@fault(4, lambda setup: setup.project)
def switch_off_and_on(trial):
    """A worker is killed while the experiment is off."""
    with trial.sending:
        trial.live.command("off", experiment="length")
    kill_while_ingesting(trial)
    trial.recover()
    with trial.sending:
        trial.live.command("on", experiment="length")


# Brokers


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

    broker = trial.rng.choice(trial.brokers)
    trial.wait_until(trial.live.connection.log.workers, "the group's coordinator answers")
    crash_a_broker(trial, broker.kill)
    trial.recover()  # On the two that are left.
    trial.wait_until(trial.live.connection.log.workers, "the group's new coordinator answers")
    broker.start()
    trial.wait_until(all_in_sync, "the broker has caught up")


# Snapshots


def wait_for_snapshots(trial):
    """Until each shard's latest holds all that was sent. Call it with no input on its way."""

    def written():
        trailers = [latest_trailer(trial.live.connection.log, shard) for shard in range(trial.setup.shards)]
        return all(trailers) and sum(t.header.state.records for t in trailers) == trial.sent

    trial.wait_until(written, "the snapshots hold everything")


def lose_workers_and_redis(trial):
    for worker in list(trial.workers):
        trial.kill(worker)
    trial.live.empty_redis()


@fault(4)
def delete_snapshots_and_history(trial):
    log = trial.live.connection.log
    for answer in log.admin.delete_topics(
        [f"{trial.live.name}.{t}" for t in ("snapshots", "history")]
    ).values():
        answer.result()
    trial.wait_until(lambda: len(log.describe(["snapshots", "history"])) == 2, "both are made again")
    with trial.sending:
        wait_for_snapshots(trial)
    lose_workers_and_redis(trial)


# Redis


def without_sentinels(setup):
    """Sentinels would turn these faults into failovers."""
    return setup.redis_nodes != 2


def node_of(trial, shard):
    if len(trial.redis_nodes) == 1:
        return trial.redis_nodes[0]
    port = (
        trial.live.connection.stores[shard]._client.get_node_from_key(keys_of(trial.live.name, shard)[0]).port
    )
    return next(node for node in trial.redis_nodes if node.port == port)


@contextmanager
def noticed(trial, text):
    """The block's fault must make some worker say this."""
    trial.wait_until_ready()
    said = {worker: len(worker.log) for worker in trial.workers}
    yield
    trial.wait_until(lambda: any(text in w.log[start:] for w, start in said.items()), f"one says {text!r}")


@fault(8, without_sentinels)
def restart_redis(trial):
    node = node_of(trial, trial.any_shard())
    restore(node, back_up(node))


@fault(8, lambda setup: setup.redis_nodes == 1)
def empty_redis(trial):
    owner = trial.catch_checkpointing(trial.any_shard(), sealed=trial.rng.random() < 0.5)
    send(trial.redis_nodes[0], "FLUSHALL")
    thaw(owner)


@fault(6, lambda setup: setup.redis_nodes == 3)
def empty_one_cluster_node(trial):
    node = node_of(trial, trial.any_shard())
    if trial.rng.random() < 0.5:
        send(node, "FLUSHALL")
    else:
        node.kill()
        node.start()
    trial.wait_for_checkpoints()  # With no boundary to prompt it.


def old_backup(trial):
    """Taken in the middle of a checkpoint, and two periods before this returns."""
    shard = trial.any_shard()
    owner, node = trial.catch_checkpointing(shard, trial.rng.random() < 0.5), node_of(trial, shard)
    backup = back_up(node)
    thaw(owner)
    trial.recover()
    trial.recover()
    return shard, node, backup


@fault(6, without_sentinels)
def restore_an_old_backup(trial):
    _, node, backup = old_backup(trial)
    restore(node, backup)
    trial.wait_for_checkpoints()


@fault(6, without_sentinels)
def take_over_from_an_old_backup(trial):
    shard, node, backup = old_backup(trial)
    trial.kill(trial.worker_that(LIVE, shard))
    restore(node, backup)


def close_without_redis(trial):
    trial.send_crowd()
    trial.close_period()
    trial.close_period()


def wait_until_steady(trial):
    """Taking a shard needs Redis, so a handover must not still be on its way when Redis goes."""

    def steady():
        counts = [len(shards) for _, shards in trial.live.connection.log.workers()]
        shared_out = len(counts) == len(trial.workers) and sum(counts) == trial.setup.shards
        live = sum(state_of(w, shard) == LIVE for w in trial.workers for shard in range(trial.setup.shards))
        return shared_out and max(counts) - min(counts) <= 1 and live == trial.setup.shards

    trial.wait_until_ready()
    trial.wait_until(steady, "the shards are shared out")


@fault(8, without_sentinels)
def fill_redis(trial):
    wait_until_steady(trial)
    node = node_of(trial, trial.any_shard())
    send(node, "CONFIG", "SET", "maxmemory", 1)
    close_without_redis(trial)
    trial.wait_until(lambda: "errorstat_OOM" in send(node, "INFO", "errorstats"), "Redis refuses a write")
    send(node, "CONFIG", "SET", "maxmemory", 0)


@fault(6, without_sentinels)
def hang_redis(trial):
    wait_until_steady(trial)
    node = node_of(trial, trial.any_shard())
    node.process.send_signal(signal.SIGSTOP)
    close_without_redis(trial)
    node.process.send_signal(signal.SIGCONT)


@fault(2, without_sentinels)
def redis_away_for_a_minute(trial):
    wait_until_steady(trial)
    node = node_of(trial, trial.any_shard())
    backup, back_at_s = back_up(node), time.monotonic() + 60
    with noticed(trial, "Checkpoints are delayed"):
        node.kill()
        while time.monotonic() < back_at_s:
            trial.close_period()
            time.sleep(5)
    restore(node, backup)


@fault(4, lambda setup: setup.redis_nodes == 2)
def sentinel_fails_over(trial):
    """The primary dies under load, with a period that its replica never got."""
    primary, replica = trial.watched.roles()
    client = Client.from_config(trial.live.path, lookup_timeout_s=5)
    trial.wait_until(lambda: client.arm("c0"), "lookups answer")
    send(replica, "CONFIG", "SET", "masterauth", "wrong")  # So that it cannot link again.
    send(primary, "CLIENT", "KILL", "TYPE", "replica")
    trial.close_period()
    trial.wait_for_checkpoints()
    assert not is_linked(replica)
    primary.kill()
    trial.watched.wait_for_promotion(replica)
    trial.wait_for_checkpoints()  # With no boundary to prompt it.
    trial.wait_until(lambda: client.arm("c0").period > trial.boundaries, "lookups read the new primary")
    send(replica, "CONFIG", "SET", "masterauth", "")
    primary.start()
    send(primary, "REPLICAOF", HOST, replica.port)  # The sentinels would do this, some seconds later.


# Input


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


@fault(8)
def upstream_aborts(trial):
    producer, _ = upstream_transaction(trial)
    trial.boundary()
    producer.abort_transaction(PATIENCE_S)


@fault(8)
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


@fault(6)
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


# Those that may stop a worker


def assert_stops(worker, cause, remedy):
    assert worker.process.wait(PATIENCE_S) == 1, worker.log
    message = worker.log.partition("Error: ")[2]
    assert cause in message and remedy in message, worker.log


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


@fault(2, final=True)
def recreate_outcomes(trial):
    recreate(trial, "outcomes")


@fault(2, final=True)
def recreate_control(trial):
    recreate(trial, "control")


@fault(2, final=True)
def recreate_journal(trial):
    recreate(trial, "journal")


def age_out(trial):
    log = trial.live.connection.log
    ends = log.ends("outcomes", range(log.describe()["outcomes"].partitions))
    asked = [TopicPartition(f"{trial.live.name}.outcomes", *end) for end in ends.items()]
    for answer in log.admin.delete_records(asked).values():
        answer.result()


@fault(2, final=True)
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


@fault(2, final=True)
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


@fault(2, lambda setup: setup.shards > 1, final=True)
def partitions_break_the_shards(trial):
    with stopping_everyone(trial, "shards cannot share evenly", "Add partitions until there are"):
        add_to_outcomes(trial, 1)
    add_to_outcomes(trial, trial.setup.shards - 1)  # The remedy works.
    trial.workers.clear()
    trial.check()
