"""Remembers each individual's recent event ids, so that an outcome sent twice counts once.

An individual's ids are one byte string, oldest first. Each entry is a 64-bit hash of the id and the day on
which it arrived. Memory therefore follows the ids sent, and a checkpoint can share the string without a copy.
"""

from itertools import count

import numpy as np
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from stream_rita.core.arrays import Array, Ints, Mask
from stream_rita.core.settings import VALUE

FEWEST_IDS = 64  # Remembered however old they are.
MOST_IDS = 10_000  # Room for an upload of 5,000, and as many other events before its retry.
REMEMBERED_DAYS = 7
ENTRY = np.dtype([("hash", "V8"), ("day", "<u2")])
_DAY_MS = 86_400_000


def find_repeats(
    remembered: Array,
    rows: Ints,
    ids: list[str | int | None],
    timestamps_ms: Ints,
    valid: dict[str, Mask],
    metrics: int,
) -> dict[str, Ints]:
    """For each metric, the `valid` positions whose id is `remembered` for their row. Adds the others there.

    All of a project's `metrics` share a row's string, so its limits are multiplied by their number.
    """
    names, table = sorted(valid), np.zeros((len(ids), len(valid)), bool)
    for number, name in enumerate(names):
        table[:, number] = valid[name]
    if not all(ids):  # An empty id is no id: taken as one, it would drop every outcome but the first.
        table[[event_id is None or event_id == "" for event_id in ids]] = False
    positions, which = np.nonzero(table)  # In log order, so where a batch ends changes nothing.
    seeds = np.array([0 if name == VALUE else xxh3_64_intdigest(name.encode()) for name in names], np.uint64)
    encoded = [f"{ids[position]}".encode() for position in positions.tolist()]
    hashes = map(xxh3_64_digest, encoded, seeds[which].tolist())
    days = (timestamps_ms[positions] // _DAY_MS).astype("<u2").view("V2").tolist()
    repeats, full = [], MOST_IDS * metrics * ENTRY.itemsize
    for at, row, hashed, day in zip(count(), rows[positions].tolist(), hashes, days):
        seen = remembered[row]
        # A match across two entries is as unlikely as a collision, so the search need not be aligned.
        if hashed in seen:
            repeats.append(at)
        elif seen.endswith(day) and len(seen) < full:
            remembered[row] = seen + (hashed + day)
        else:
            remembered[row] = _with_room(seen, day, metrics) + (hashed + day)
    return {name: positions[repeats][which[repeats] == number] for number, name in enumerate(names)}


def _with_room(seen: bytes, day: bytes, metrics: int) -> bytes:
    """Ages ids from the individual's previous active day, so that a long absence expires none by itself."""
    if len(seen) > FEWEST_IDS * metrics * ENTRY.itemsize and not seen.endswith(day):
        days = np.frombuffer(seen, ENTRY)["day"]
        first_recent = int(np.argmax(days >= int(days[-1]) - REMEMBERED_DAYS))
        seen = seen[min(first_recent, len(days) - FEWEST_IDS * metrics) * ENTRY.itemsize :]
    return seen[-(MOST_IDS * metrics - 1) * ENTRY.itemsize :]
