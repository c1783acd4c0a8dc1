"""Remembers each individual's recent event ids, so that an outcome sent twice counts once.

An individual's ids are one byte string, oldest first. Each entry is a 64-bit hash of the id and the day on
which it arrived. Memory therefore follows the ids sent, and a checkpoint can share the string without a copy.
"""

from itertools import compress

import numpy as np
from xxhash import xxh3_64_digest

from stream_rita.core.arrays import Array, Ints

FEWEST_IDS = 64  # Remembered however old they are.
MOST_IDS = 10_000  # Room for an upload of 5,000, and as many other events before its retry.
REMEMBERED_DAYS = 7
ENTRY = np.dtype([("hash", "V8"), ("day", "<u2")])
_DAY_MS = 86_400_000


def find_repeats(
    remembered: Array, rows: Ints, ids: list[str | int | None], timestamps_ms: Ints
) -> list[int]:
    """The positions whose id is among those `remembered` for their row. Adds the others there."""
    given = rows >= 0
    if not all(ids):  # An empty id is no id: taken as one, it would drop every outcome but the first.
        given &= np.array([event_id is not None and event_id != "" for event_id in ids])
    positions = np.flatnonzero(given)
    hashes = [xxh3_64_digest(f"{event_id}".encode()) for event_id in compress(ids, given.tolist())]
    days = (timestamps_ms[positions] // _DAY_MS).astype("<u2").view("V2").tolist()
    repeats, full = [], MOST_IDS * ENTRY.itemsize
    for position, row, hashed, day in zip(
        positions.tolist(), rows[positions].tolist(), hashes, days, strict=True
    ):
        seen = remembered[row]
        # A match across two entries is as unlikely as a collision, so the search need not be aligned.
        if hashed in seen:
            repeats.append(position)
        elif seen.endswith(day) and len(seen) < full:
            remembered[row] = seen + (hashed + day)
        else:
            remembered[row] = _with_room(seen, day) + (hashed + day)
    return repeats


def _with_room(seen: bytes, day: bytes) -> bytes:
    """Ages ids from the individual's previous active day, so that a long absence expires none by itself."""
    if len(seen) > FEWEST_IDS * ENTRY.itemsize and not seen.endswith(day):
        days = np.frombuffer(seen, ENTRY)["day"]
        first_recent = int(np.argmax(days >= int(days[-1]) - REMEMBERED_DAYS))
        seen = seen[min(first_recent, len(days) - FEWEST_IDS) * ENTRY.itemsize :]
    return seen[-(MOST_IDS - 1) * ENTRY.itemsize :]
