"""python -m tests.simulated [--seeds 10000] [--first 0]"""

import argparse
import sys
import time
import traceback
from collections import Counter

from tests.simulated.simulation import simulate

parser = argparse.ArgumentParser(description="Runs the worker under simulated faults.")
parser.add_argument("--seeds", type=int, default=10_000, help="how many to run")
parser.add_argument("--first", type=int, default=0, help="the seed to start from")
options = parser.parse_args()

failed, injected, began_s = [], Counter(), time.monotonic()
for done, seed in enumerate(range(options.first, options.first + options.seeds), 1):
    try:
        injected.update(fault for fault, _ in simulate(seed).elements())
    except Exception:
        failed.append(seed)
        traceback.print_exc()
    if done % 100 == 0 or done == options.seeds:
        elapsed_s = time.monotonic() - began_s
        print(f"{done:,} of {options.seeds:,} seeds, {len(failed)} failed, {elapsed_s:.0f} s", flush=True)
print(", ".join(f"{count:,} {fault}" for fault, count in injected.most_common()))
sys.exit(f"Failed seeds: {failed}" if failed else 0)
