"""Deals faults from the table into rounds, each a new experiment, and runs them.

python -m tests.faults.soak [--seed N] [--faults N] [--jobs N] [--round N]
"""

import argparse
import itertools
import math
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

from tests.faults.table import FAULTS, suffer
from tests.faults.trial import Setup, trial_on
from tests.support.servers import BriefKafka

ROUND_LENGTHS = {0: 8, 1: 10, 3: 3}  # By the number of brokers. Three use much CPU.
SETUPS = [
    Setup(
        brokers, redis_nodes, shards, workers, relays=min(brokers, 1), project=project, proxied=brokers == 1
    )
    for brokers, redis_nodes in ((0, 1), (0, 2), (0, 3), (1, 1), (3, 1), (3, 3))
    for shards, workers, project in itertools.product((1, 2, 4), (1, 2, 3), (False, True, True))
]


def deal(seed, count):
    """Rounds that hold every kind of fault, in proportion to its weight."""
    rng, total = random.Random(seed), sum(fault.weight for fault in FAULTS.values())
    deck = [name for name, fault in FAULTS.items() for _ in range(math.ceil(fault.weight * count / total))]
    rng.shuffle(deck)
    rounds = []
    while deck:
        setups = [setup for setup in SETUPS if FAULTS[deck[0]].fits(setup)]
        fewest_brokers = min(setup.brokers for setup in setups)
        setup = rng.choice([setup for setup in setups if setup.brokers == fewest_brokers])
        fitting = [name for name in deck if FAULTS[name].fits(setup)]
        # Brokers are slow to start, so the faults that need them go first.
        fitting.sort(key=lambda name: FAULTS[name].fits(setup._replace(brokers=0, relays=0, proxied=False)))
        names = [name for name in fitting if not FAULTS[name].final][: ROUND_LENGTHS[setup.brokers]]
        rng.shuffle(names)
        names += [name for name in fitting if FAULTS[name].final][:1]
        for name in names:
            deck.remove(name)
        rounds.append((setup, names))
    return sorted(rounds, key=lambda dealt: -dealt[0].brokers)  # The slowest start first.


def cpu_s():
    """What this process and its ended children have used."""
    return sum(os.times()[:4])


def play(number, setup, names, bootstrap, seed):
    """Returns how many decisions were compared, or None after a failure, whose logs are kept."""
    directory, began_s = Path(tempfile.mkdtemp(prefix=f"soak-round-{number}-")), time.monotonic()

    used_s = cpu_s()

    def tell(what):
        print(f"  round {number}, {time.monotonic() - began_s:4.0f} s: {what}", flush=True)

    try:
        with trial_on(setup, bootstrap, directory, seed * 1000 + number) as trial:
            suffer(trial, names, tell)
    except Exception:
        print(
            f"Round {number} FAILED: {setup} {names}\n{traceback.format_exc()}Logs: {directory}", flush=True
        )
        return None
    shutil.rmtree(directory)
    tell(f"ended, after {cpu_s() - used_s:.0f} s of CPU")
    return trial.compared


def main():
    parser = argparse.ArgumentParser(description="Runs real faults, and checks each against a run without.")
    parser.add_argument("--seed", type=int, default=1, help="fixes the faults and the input, not the timing")
    parser.add_argument("--faults", type=int, default=200, help="at least this many, and every kind")
    parser.add_argument("--jobs", type=int, default=2, help="rounds to run at once")
    parser.add_argument("--round", type=int, action="append", help="run only this round; may be repeated")
    options = parser.parse_args()
    rounds = dict(enumerate(deal(options.seed, options.faults), 1))
    rounds = {number: rounds[number] for number in options.round or rounds}
    total, began_s = sum(len(names) for _, names in rounds.values()), time.monotonic()
    print(f"{total} faults in {len(rounds)} rounds, seed {options.seed}", flush=True)

    passed, failed, compared = Counter(), [], 0
    with (
        BriefKafka() as kafka,
        ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool,
    ):
        playing = {pool.submit(play, n, *rounds[n], kafka.bootstrap, options.seed): n for n in rounds}
        for finished in as_completed(playing):
            number, decisions = playing[finished], finished.result()
            if decisions is None:
                failed.append(number)
                continue
            setup, names = rounds[number]
            passed.update(names)
            compared += decisions
            print(
                f"[{passed.total()}/{total}] Round {number} equals a run without faults: {setup}", flush=True
            )

    for name in FAULTS:
        print(f"{passed[name]:4}  {name}")
    minutes = (time.monotonic() - began_s) / 60
    print(f"{passed.total()} of {total} faults passed in {minutes:.0f} min; {compared:,} decisions compared.")
    if failed:
        again = " ".join(f"--round {number}" for number in sorted(failed))
        sys.exit(f"To repeat the failures: --seed {options.seed} --faults {options.faults} {again}")


if __name__ == "__main__":
    main()
