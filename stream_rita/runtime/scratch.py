"""A temporary folder for a service that keeps large files for as long as it runs."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stream_rita.core.errors import RitaError

_PREFIX, _SUFFIX = "stream-rita-", ".scratch"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """It first removes the folders of processes that were killed, so that restarts do not fill the disk.

    A folder in use is locked, which also keeps systemd from clearing out its old files.
    """
    with writing_in("a temporary folder"):
        made = Path(tempfile.mkdtemp(prefix=_PREFIX))
    for abandoned in made.parent.glob(f"{_PREFIX}*{_SUFFIX}"):
        with suppress(OSError), _locked(abandoned):
            shutil.rmtree(abandoned)
    with _locked(made):
        folder = made.rename(made.with_suffix(_SUFFIX))  # Others only look for it once it is locked.
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def writing_in(folder: Path | str) -> Iterator[None]:
    """Turns a full or read-only disk into an error with a remedy."""
    try:
        yield
    except OSError as error:
        raise RitaError(
            f"Cannot write in {folder}: {error.strerror}. Set TMPDIR to a writable folder with free space."
        ) from None


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Raises OSError if someone else holds the lock."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
