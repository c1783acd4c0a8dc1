"""Runs the jobs of this folder, each of which prints how many outcomes a second it took."""

import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from platformdirs import user_cache_path

from benchmarks import stage

REQUIREMENTS = {"pathway": ["pathway~=0.33", "opentelemetry-sdk<1.38"], "quix": ["quixstreams~=3.28"]}


def python_of(job):
    """Each peer pins libraries of its own, so each gets an environment in the user's cache."""
    if job not in REQUIREMENTS:
        return sys.executable
    folder = user_cache_path("stream-rita") / "peers" / job
    if not (folder / "installed").exists():
        stage.note(f"installing {job}")
        venv.create(folder, with_pip=True, clear=True)
        subprocess.run([folder / "bin" / "pip", "install", "--quiet", *REQUIREMENTS[job]], check=True)
        (folder / "installed").touch()
    return folder / "bin" / "python"


def run_job(job, servers, topic, count, *options, threads=1):
    script, env = Path(__file__).parent / f"{job}_job.py", os.environ | {"PATHWAY_THREADS": str(threads)}
    command = [python_of(job), script, servers.bootstrap, topic, str(count), *options]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True)
    if done.returncode:
        sys.exit(done.stderr.decode()[-3000:])
    return float(done.stdout.split()[-1])
