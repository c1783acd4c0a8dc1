"""Restarts a lone broker again and again under load, which now and then leaves a transaction hanging.

python -m tests.faults.restarts [--restarts N] [--seed N]
"""

import argparse
import json
import shutil
import tempfile
import time
from collections import Counter
from pathlib import Path

from stream_rita.local.install import KAFKA_VERSION
from tests.faults.trial import Setup, trial_on

SETUP = Setup(brokers=1, shards=2, workers=1, relays=1)


def restart(trial):
    """Mostly a clean stop, since that is when Kafka skips markers. Sometimes our processes die with it."""
    (broker,), rng = trial.brokers, trial.rng
    time.sleep(rng.uniform(0.5, 1.5))
    broker.kill() if rng.random() < 0.1 else broker.stop()
    for process in (*trial.workers, *trial.relays):
        if rng.random() < 0.1:
            trial.kill(process)
    broker.start()
    trial.recover()


def hangs_repaired(trial):
    lines = (line for process in trial.live.processes for line in process.log.split("\n")[:-1])
    hangs = (json.loads(line) for line in lines if "Ending a hanging transaction." in line)
    return Counter(hang["writer"].partition("-")[0] for hang in hangs)


def main():
    parser = argparse.ArgumentParser(description="Restarts a broker under workers and a relay.")
    parser.add_argument("--restarts", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1, help="fixes the faults and the input, not the timing")
    options = parser.parse_args()
    directory, began_s = Path(tempfile.mkdtemp(prefix="restarts-")), time.monotonic()
    print(f"Kafka {KAFKA_VERSION}. If this fails, the logs stay in {directory}.", flush=True)
    with trial_on(SETUP, None, directory, options.seed) as trial:
        for number in range(1, options.restarts + 1):
            restart(trial)
            hangs, minutes = hangs_repaired(trial), (time.monotonic() - began_s) / 60
            print(
                f"[{number}/{options.restarts}] {minutes:.1f} min. "
                f"Hanging transactions so far: {hangs['shard']} of shards, {hangs['relay']} of the relay.",
                flush=True,
            )
        trial.check()
        trial.live.run("verify")
    shutil.rmtree(directory)
    print(f"{trial.compared:,} decisions equal those of a run without faults.")
    print(f"{trial.app.sent:,} events were each relayed once.")


if __name__ == "__main__":
    main()
