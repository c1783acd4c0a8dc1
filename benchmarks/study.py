"""Times `export` and `report` on real servers, and shows how their memory follows the number of periods.

    python benchmarks/study.py [--individuals 10000] [--periods 60 240]

It starts a Kafka and a Redis of its own, and fills an experiment of each length with World 4.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from stream_rita.backends.config import ENV_PREFIX
from stream_rita.backends.local import local_servers

COMMAND = [sys.executable, "-m", "stream_rita"]
MEASURED = ("export --out rows.parquet", "export --out rows.csv", "report", "report rows.parquet")
# Those left out would win over the configs made here, and aim them at real servers.
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.upper().startswith(ENV_PREFIX)}


def start(arguments: str, directory: Path) -> subprocess.Popen:
    return subprocess.Popen(
        [*COMMAND, *arguments.split()], cwd=directory, env=ENVIRONMENT, stdout=subprocess.DEVNULL
    )


def measure(arguments: str, directory: Path) -> str:
    began_s = time.monotonic()
    _, status, usage = os.wait4(start(arguments, directory).pid, 0)
    if status:
        raise SystemExit(f"`stream-rita {arguments}` failed.")
    peak_mb = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    cpu_s = usage.ru_utime + usage.ru_stime
    return f"{time.monotonic() - began_s:6.1f} s, {cpu_s:6.1f} s of CPU, {peak_mb:5.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--individuals", type=int, default=10_000)
    parser.add_argument("--periods", type=int, nargs="+", default=[60, 240])
    arguments = parser.parse_args()
    with local_servers() as servers:
        for number, periods in enumerate(arguments.periods):
            with tempfile.TemporaryDirectory() as name:
                directory = Path(name)
                addresses = f"--kafka {servers.bootstrap} --redis {servers.redis_url}"
                measure(f"init study{number} --measure mean {addresses}", directory)
                with start("worker --port 0", directory) as worker:
                    try:
                        size = f"--individuals {arguments.individuals} --periods {periods}"
                        measure(f"replay --world 4 {size}", directory)
                        print(f"{arguments.individuals:,} individuals, {periods:,} periods")
                        for command in MEASURED:
                            print(f"  {command:26} {measure(command, directory)}", flush=True)
                    finally:
                        worker.terminate()


if __name__ == "__main__":
    main()
