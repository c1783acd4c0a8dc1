"""Workers and relays that die, freeze, join or leave, and projects that change under them."""

import time

from tests.faults.checking import assert_stops
from tests.faults.kinds import fault
from tests.faults.trial import ATTEMPTS, LIVE, RECOVERING, freeze, state_of, thaw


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
    newcomer = trial.start("worker")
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


@fault(6, lambda setup: setup.relays)
def kill_while_relaying(trial):
    trial.kill(trial.catch_relaying())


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
