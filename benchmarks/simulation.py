"""Times `stream-rita simulate` against its targets, each case in a fresh process."""

import os
import subprocess
import sys
import time

# The arguments, and the targets in seconds and megabytes.
CASES = [
    ("--world 4 --seeds 100", 5, None),
    ("--world 4 --seeds 100 --against rct", 5, None),
    ("--world 4 --seeds 1 --individuals 1000000", 30, 1000),
    ("--world 4 --seeds 1 --individuals 1000000 --against rct", 30, 1000),
]


def measure(arguments: str) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak megabytes, start-up included."""
    command = [sys.executable, "-c", "from stream_rita.cli import main; main()", "simulate", "--json"]
    started_s = time.perf_counter()
    with subprocess.Popen([*command, *arguments.split()], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"simulate {arguments} failed")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - started_s, usage.ru_utime + usage.ru_stime, peak_bytes / 1e6


def main() -> None:
    print("| `stream-rita simulate` | Wall s | CPU s | Peak MB | Target | Met |\n|---|---|---|---|---|---|")
    for arguments, limit_s, limit_mb in CASES:
        wall_s, cpu_s, peak_mb = measure(arguments)
        target = f"{limit_s} s" + (f", {limit_mb} MB" if limit_mb else "")
        met = "yes" if wall_s < limit_s and (limit_mb is None or peak_mb < limit_mb) else "no"
        print(
            f"| `{arguments}` | {wall_s:.1f} | {cpu_s:.1f} | {peak_mb:.0f} | {target} | {met} |", flush=True
        )


if __name__ == "__main__":
    main()
