"""A backup on disk: a first line, sections that each start with their length, and a SHA-256 of all that.

The last section says what the backup contains. Its length comes after it, so that it can be read first.
"""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from stream_rita.core.errors import RitaError
from stream_rita.core.formats.backup import Contents, Section, unpack_section
from stream_rita.core.formats.packing import pack, unpack
from stream_rita.replica.together import OnProgress

_FIRST_LINE = b"stream-rita backup\n"
_LENGTH_BYTES, _DIGEST_BYTES = 8, 32
_READ_BYTES = 1 << 22


class BackupWriter:
    """Holds the open file, and the checksum of what has been written to it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._hash = file, hashlib.sha256()
        self._write(_FIRST_LINE)

    def add(self, section: Section) -> None:
        packed = pack(section)
        self._write(len(packed).to_bytes(_LENGTH_BYTES), packed)

    def finish(self, contents: Contents) -> None:
        packed = pack(contents)
        self._write(packed, len(packed).to_bytes(_LENGTH_BYTES))
        self._file.write(self._hash.digest())

    def _write(self, *parts: bytes) -> None:
        for part in parts:
            self._hash.update(part)
            self._file.write(part)


@contextmanager
def writing(path: Path) -> Iterator[BackupWriter]:
    """Only its owner can read the file, and it gets its name only if the block succeeds."""
    try:
        if path.exists() and not (path.is_file() and _is_replaceable(path)):
            raise RitaError(f"{path} exists and is not a backup, so it was left alone. Give another name.")
        with tempfile.TemporaryDirectory(prefix=".stream-rita-", dir=path.parent) as directory:
            staged = Path(directory, path.name)
            staged.touch(0o600)
            with staged.open("wb") as file:
                yield BackupWriter(file)
                file.flush()
                os.fsync(file.fileno())
            staged.replace(path)
        # The next step may be `destroy`, so the new name must survive a power cut too.
        folder = os.open(path.parent, os.O_RDONLY)
        os.fsync(folder)
        os.close(folder)
    except OSError as error:
        raise RitaError(
            f"Cannot write {path}: {error.strerror}. Check the folder and its free space."
        ) from None


def _is_replaceable(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_FIRST_LINE)) in (_FIRST_LINE, b"")


class BackupReader:
    """Holds an open backup whose checksum was found right, and its contents."""

    def __init__(self, file: IO[bytes], on_progress: OnProgress) -> None:
        self._file, self._on_progress = file, on_progress
        if file.read(len(_FIRST_LINE)) != _FIRST_LINE:
            raise RitaError(f"{file.name} is not a backup. Give a file that `stream-rita backup` wrote.")
        size, found = file.seek(0, os.SEEK_END) - _DIGEST_BYTES, hashlib.sha256()
        file.seek(0)
        for start in range(0, size, _READ_BYTES):
            on_progress("Checking the file", start, size)
            found.update(file.read(min(_READ_BYTES, size - start)))
        if file.read() != found.digest():
            raise RitaError(f"{file.name} is cut off or damaged, so nothing was restored. Use another copy.")
        file.seek(size - _LENGTH_BYTES)
        length = self._length()
        self._end = file.seek(size - _LENGTH_BYTES - length)
        self.contents: Contents = unpack(file.read(length), Contents, "The backup")

    def sections(self) -> Iterator[Section]:
        self._file.seek(len(_FIRST_LINE))
        while (done := self._file.tell()) < self._end:
            self._on_progress("Restoring", done, self._end)
            yield unpack_section(self._file.read(self._length()))

    def _length(self) -> int:
        return int.from_bytes(self._file.read(_LENGTH_BYTES))


@contextmanager
def reading(path: Path, on_progress: OnProgress) -> Iterator[BackupReader]:
    try:
        with path.open("rb") as file:
            yield BackupReader(file, on_progress)
    except OSError as error:
        cause = error.strerror or "it is read twice, which a pipe does not allow"
        raise RitaError(f"Cannot read {path}: {cause}. Give the path of a backup file.") from None
