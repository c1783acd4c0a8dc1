"""Unpacks Debian packages into a folder. With package lists of its own, apt needs no root."""

import shutil
import subprocess


def unpack(target, *arguments):
    """Runs `apt-get` with arguments that download packages, and extracts those."""
    lists = target / "lists"
    for folder in ("partial", "archives/partial"):
        (lists / folder).mkdir(parents=True)
    options = [f"Dir::State::Lists={lists}", f"Dir::Cache={lists}", f"Dir::Cache::Archives={lists}/archives"]
    apt = ["apt-get", "--yes", *(f"-o{option}" for option in (*options, "Debug::NoLocking=1"))]
    for command in (["update"], arguments):
        done = subprocess.run([*apt, *command], cwd=lists, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    for package in lists.rglob("*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, target], check=True)
    shutil.rmtree(lists)
