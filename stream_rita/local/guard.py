"""A script that waits for its parent to end, then kills its own process group and removes a directory.

The kernel closes the parent's end of our stdin however the parent ends, kill -9 included.
"""

import os
import shutil
import signal
import sys
import time

if __name__ == "__main__":
    # An orphaned group is sent SIGHUP if one of its members is stopped.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    sys.stdin.read()
    group = os.getpid()
    if os.fork():
        os.wait()
    else:
        os.setsid()  # Step out of the group, to outlive it.
        os.killpg(group, signal.SIGKILL)
        time.sleep(0.5)  # A killed process may still finish creating a file.
        shutil.rmtree(sys.argv[1], ignore_errors=True)
