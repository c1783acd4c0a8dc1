"""A Redis that restarts, empties, rolls back, fills, hangs or fails over."""

import signal
import time
from contextlib import contextmanager

from stream_rita import Client
from stream_rita.backends.redis.store import keys_of
from stream_rita.local.server import HOST
from tests.faults.kinds import fault
from tests.faults.trial import LIVE, state_of, thaw
from tests.support.sentinel import is_linked
from tests.support.servers import back_up, restore, send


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
    trial.wait_until(lambda: client.arm("nobody"), "lookups answer")
    send(replica, "CONFIG", "SET", "masterauth", "wrong")  # So that it cannot link again.
    send(primary, "CLIENT", "KILL", "TYPE", "replica")
    trial.close_period()
    trial.wait_for_checkpoints()
    assert not is_linked(replica)
    primary.kill()
    trial.watched.wait_for_promotion(replica)
    trial.wait_for_checkpoints()  # With no boundary to prompt it.
    # A stranger's answer is for the open period. A member's can be from any earlier one.
    trial.wait_until(lambda: client.arm("nobody").period > trial.boundaries, "lookups read the new primary")
    send(replica, "CONFIG", "SET", "masterauth", "")
    primary.start()
    send(primary, "REPLICAOF", HOST, replica.port)  # The sentinels would do this, some seconds later.
