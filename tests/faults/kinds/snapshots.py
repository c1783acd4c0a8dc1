"""The loss of snapshots."""

from stream_rita.backends.snapshots import latest_trailer
from tests.faults.kinds import fault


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
    log, trial.history_was_deleted = trial.live.connection.log, True
    for answer in log.admin.delete_topics(
        [f"{trial.live.name}.{t}" for t in ("snapshots", "history")]
    ).values():
        answer.result()
    trial.wait_until(lambda: len(log.describe(["snapshots", "history"])) == 2, "both are made again")
    with trial.sending:
        wait_for_snapshots(trial)
    lose_workers_and_redis(trial)
