"""Resets, stalls and delay between a live worker or relay and its servers.

Most begin while the process is frozen in the middle of a write, and it is thawed into the fault.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from stream_rita.backends.kafka import KafkaLog
from stream_rita.config import load_config
from stream_rita.local.server import HOST
from tests.faults.kinds import fault
from tests.faults.kinds.redis import close_without_redis, wait_until_steady
from tests.faults.trial import LIVE, PATIENCE_S, thaw
from tests.support.proxy import BOTH, REPLIES, REQUESTS


def is_proxied(setup):
    return setup.proxied


def has_proxied_relay(setup):
    return setup.proxied and setup.relays


def worker_to_kafka(trial, shard=None):
    catch = trial.rng.choice([trial.catch_closing, trial.catch_ingesting])
    worker = catch(trial.any_shard() if shard is None else shard)
    return worker, trial.link_of[worker].kafka


def relay_to_kafka(trial):
    relay = trial.catch_relaying()
    return relay, trial.link_of[relay].kafka


def worker_to_redis(trial):
    worker = trial.catch_checkpointing(trial.any_shard(), sealed=trial.rng.random() < 0.5)
    return worker, trial.link_of[worker].redis


@contextmanager
def stalled(trial, process, proxy, directions=None):
    """The block begins once the stall has held something back."""
    held, proxy.stalled = proxy.held, directions or trial.rng.choice([(REQUESTS,), (REPLIES,), BOTH])
    thaw(process)
    trial.wait_until(lambda: proxy.held > held, "the stall holds something back")
    yield
    proxy.stalled = ()


# Resets


def reset(trial, process, proxy):
    """Each reset drops replies, so the process cannot know whether its requests took effect."""
    for _ in range(4):
        with stalled(trial, process, proxy, (REPLIES,)):
            assert proxy.reset()
        time.sleep(trial.rng.uniform(0.01, 0.4))


@fault(6, is_proxied)
def reset_worker_to_kafka(trial):
    reset(trial, *worker_to_kafka(trial))


@fault(6, has_proxied_relay)
def reset_relay_to_kafka(trial):
    reset(trial, *relay_to_kafka(trial))


@fault(6, is_proxied)
def reset_worker_to_redis(trial):
    reset(trial, *worker_to_redis(trial))


@fault(1, is_proxied)
def reset_while_asking_for_offsets(trial):
    """A worker's request for offsets is too brief to catch, so this makes the same request itself."""
    direct, proxy = trial.live.connection.log, trial.free_link().kafka
    config = trial.live.config_file({"kafka": {"bootstrap.servers": f"{HOST}:{proxy.port}"}})
    log = KafkaLog(load_config(config), PATIENCE_S)
    assert log.ends("control", [0]) == direct.ends("control", [0])
    with ThreadPoolExecutor(1) as pool:
        held, proxy.stalled = proxy.held, (REPLIES,)
        asking = pool.submit(log.ends, "control", [0])
        trial.wait_until(lambda: proxy.held > held, "the reply is held back")
        proxy.reset()
        proxy.stalled = ()
        assert asking.result() == direct.ends("control", [0])


# Stalls


def stall(trial, process, proxy):
    """Some are shorter than the group's session and the timeout of a request, and some longer."""
    with stalled(trial, process, proxy):
        time.sleep(trial.rng.choice([1, 3, 7]))


@fault(4, is_proxied)
def stall_worker_to_kafka(trial):
    stall(trial, *worker_to_kafka(trial))


@fault(4, has_proxied_relay)
def stall_relay_to_kafka(trial):
    stall(trial, *relay_to_kafka(trial))


@fault(4, is_proxied)
def stall_worker_to_redis(trial):
    wait_until_steady(trial)
    worker, proxy = worker_to_redis(trial)
    said = len(worker.log)
    with stalled(trial, worker, proxy):
        close_without_redis(trial)
        trial.wait_until(lambda: "Checkpoints are delayed" in worker.log[said:], "a write times out")


@fault(4, is_proxied)
def stall_worker_to_kafka_through_a_takeover(trial):
    """The old owner runs on and can reach Redis. Its requests arrive after its successor's."""
    shard = trial.any_shard()
    if len(trial.workers) == 1:
        trial.start_worker()
    worker, proxy = worker_to_kafka(trial, shard)
    with stalled(trial, worker, proxy):
        trial.worker_that(LIVE, shard, besides=worker)
        trial.close_period()
        trial.wait_for_checkpoints()
    trial.wait_until_ready()


@fault(4, has_proxied_relay)
def stall_relay_to_kafka_through_a_takeover(trial):
    relay, proxy = relay_to_kafka(trial)
    with stalled(trial, relay, proxy):
        trial.relays.append(trial.start("relay"))
        trial.close_period()
    trial.wait_until(lambda: all(each.get("/readyz")[0] == 200 for each in trial.relays), "all are ready")


@fault(4, is_proxied)
def stall_worker_to_redis_through_a_takeover(trial):
    """The old owner's write arrives after it has died, and after its successor's checkpoint."""
    trial.start_worker()
    worker, proxy = worker_to_redis(trial)
    with stalled(trial, worker, proxy, (REQUESTS,)):
        trial.kill(worker)
        trial.close_period()
        trial.wait_for_checkpoints()


def silence(trial, process, proxy):
    """Only the process's own timeouts can end this."""
    proxy.silence()
    thaw(process)
    trial.recover()
    wait_until_steady(trial)  # Even if another worker took over, this one must come back.


@fault(1, is_proxied)
def silence_worker_to_kafka(trial):
    silence(trial, *worker_to_kafka(trial))


@fault(1, has_proxied_relay)
def silence_relay_to_kafka(trial):
    silence(trial, *relay_to_kafka(trial))


@fault(2, is_proxied)
def silence_worker_to_redis(trial):
    silence(trial, *worker_to_redis(trial))


# Delay


def delay(trial, process, proxy):
    """A period must close and reach Redis while the delay lasts."""
    proxy.delay_s = trial.rng.uniform(0.02, 0.1)
    thaw(process)
    trial.recover()
    proxy.delay_s = 0


@fault(4, is_proxied)
def delay_worker_to_kafka(trial):
    delay(trial, *worker_to_kafka(trial))


@fault(4, has_proxied_relay)
def delay_relay_to_kafka(trial):
    delay(trial, *relay_to_kafka(trial))


@fault(4, is_proxied)
def delay_worker_to_redis(trial):
    delay(trial, *worker_to_redis(trial))
