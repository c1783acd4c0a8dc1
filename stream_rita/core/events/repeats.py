"""Remembers each individual's recent event ids, so that an outcome sent twice counts once.

An individual's ids are one byte string, oldest first. Each entry is a 64-bit hash of the id and the day on
which it arrived. Memory therefore follows the ids sent, and a checkpoint can share the string without a copy.
"""

from itertools import compress, repeat

import numpy as np
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from stream_rita.core.arrays import Array, Ints, Mask, runs_of, sizes_of, starts_of
from stream_rita.core.settings import VALUE

FEWEST_IDS = 64  # Remembered however old they are.
MOST_IDS = 10_000  # Room for an upload of 5,000, and as many other events before its retry.
REMEMBERED_DAYS = 7
ENTRY = np.dtype([("hash", "<u8"), ("day", "<u2")])
_HASH_BYTES, _DAY_MS = 8, 86_400_000
_BLOCK = 32_768  # Remembered ids that are searched at a time, which stay in cache.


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
    positions, which = np.nonzero(table)  # In log order, so where a chunk ends changes nothing.
    entries, texts = np.empty(len(positions), ENTRY), [f"{event_id}" for event_id in ids]
    for number, name in enumerate(names):
        seed = 0 if name == VALUE else xxh3_64_intdigest(name.encode())
        encoded = map(str.encode, compress(texts, table[:, number].tolist()))
        entries["hash"][which == number] = np.frombuffer(
            b"".join(map(xxh3_64_digest, encoded, repeat(seed))), "<u8"
        )
    entries["day"] = timestamps_ms[positions] // _DAY_MS
    repeats = _remember(remembered, rows[positions], entries, metrics) if len(entries) else []
    return {name: positions[repeats][which[repeats] == number] for number, name in enumerate(names)}


def _remember(remembered: Array, rows: Ints, entries: Array, metrics: int) -> list[int]:
    """Adds the new entries to their rows, and returns the places of the others."""
    packed = entries.view(f"V{ENTRY.itemsize}").astype(object)
    doubtful = np.isin(rows, rows[_needs_care(remembered, rows, entries, metrics)])
    np.add.at(remembered, rows[~doubtful], packed[~doubtful])
    repeats = []
    for at, row in zip(np.flatnonzero(doubtful).tolist(), rows[doubtful].tolist(), strict=True):
        seen, entry = remembered[row], packed[at]
        # A match across two entries is as unlikely as a collision, so the search need not be aligned.
        if seen.find(entry[:_HASH_BYTES]) >= 0:
            repeats.append(at)
        else:
            remembered[row] = _with_room(seen, entry[_HASH_BYTES:], metrics) + entry
    return repeats


def _needs_care(remembered: Array, rows: Ints, entries: Array, metrics: int) -> Mask:
    """The entries that may be repeats, or may make an older one expire. Any other is simply appended."""
    strings, hashes, days = remembered.take(rows), entries["hash"].copy(), entries["day"]
    counts = sizes_of(strings.tolist()) // ENTRY.itemsize
    most_of_one_row = np.diff(np.flatnonzero(starts_of(np.sort(rows))), append=len(rows)).max()
    doubtful: Mask = (counts + most_of_one_row > MOST_IDS * metrics) | (days != days[0])
    counts[doubtful], keys = 0, hashes + rows.astype(np.uint64)
    if (twice := ~starts_of(ordered := np.sort(keys))).any():
        doubtful |= np.isin(keys, ordered[twice])

    searched = np.flatnonzero(counts)
    for block in runs_of(np.cumsum(counts[searched]) // _BLOCK):
        some = searched[block]
        stored = np.frombuffer(b"".join(strings.take(some).tolist()), ENTRY)
        ends = np.cumsum(counts[some])
        doubtful[some] |= stored["day"][ends - 1] != days[0]
        found = np.flatnonzero(stored["hash"] == hashes[some].repeat(counts[some]))
        doubtful[some[np.searchsorted(ends, found, side="right")]] = True
    return doubtful


def _with_room(seen: bytes, day: bytes, metrics: int) -> bytes:
    """Ages ids from the individual's previous active day, so that a long absence expires none by itself."""
    if len(seen) > FEWEST_IDS * metrics * ENTRY.itemsize and not seen.endswith(day):
        days = np.frombuffer(seen, ENTRY)["day"]
        first_recent = int(np.argmax(days >= int(days[-1]) - REMEMBERED_DAYS))
        seen = seen[min(first_recent, len(days) - FEWEST_IDS * metrics) * ENTRY.itemsize :]
    return seen[-(MOST_IDS * metrics - 1) * ENTRY.itemsize :]
