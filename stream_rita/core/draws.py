"""Randomness as a pure function of salt, individual and period. All of it is stored format."""

from collections.abc import Iterable, Sequence
from itertools import repeat

import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from stream_rita.core.arrays import Array, Floats, Ints, Mask

CERTAIN = 1_000_000  # Probabilities are whole parts per million (ppm), so a published one is exact.
# The numbers of the draws that are not a period's. No period gets this far, so all are independent.
FIRST_DRAW = 0
_HOLDOUT_DRAW = 1 << 40
SAMPLE_DRAW = 1 << 41  # Plus the period.
BUCKET_DRAW = 1 << 42
REMOVAL_DRAW = 1 << 43  # Plus the number of arms removed so far.


def key_of(salt: str) -> int:
    return xxh3_64_intdigest(salt.encode())


def seeds_of(salt: str, individuals: Sequence[str]) -> Array:
    return keyed_seeds(repeat(key_of(salt)), individuals)


def keyed_seeds(keys: Iterable[int], individuals: Sequence[str]) -> Array:
    return np.fromiter(
        map(xxh3_64_intdigest, map(str.encode, individuals), keys), np.uint64, len(individuals)
    )


def tombstone_of(salt: str, individual: str) -> bytes:
    return xxh3_128_digest(individual.encode(), xxh3_64_intdigest(salt.encode()))


def mix(seeds: Array, draw: int) -> Array:
    """Output number `draw` of the SplitMix64 sequence that starts at each seed."""
    bits = seeds + np.uint64((draw + 1) * 0x9E3779B97F4A7C15 % 2**64)
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    mixed: Array = bits ^ (bits >> 31)
    return mixed


def to_ppm(probabilities: Floats) -> Ints:
    """Rounds each row of probabilities to millionths that add up to exactly `CERTAIN`."""
    ppm: Ints = np.empty(probabilities.shape, np.uint32)
    running, given = np.zeros(len(ppm)), np.zeros(len(ppm))
    for arm in range(ppm.shape[1] - 1):
        running += probabilities[:, arm]
        reached = np.rint(running * CERTAIN)
        ppm[:, arm], given = reached - given, reached
    ppm[:, -1] = CERTAIN - given
    return ppm


def even_ppm(count: int, arms: int) -> Ints:
    return np.repeat(to_ppm(np.full((1, arms), 1 / arms)), count, axis=0)


def certain_ppm(chosen: Ints, arms: int) -> Ints:
    return (np.eye(arms, dtype=np.uint32) * CERTAIN).take(chosen, axis=0)


def tickets(seeds: Array, draw: int, count: int = CERTAIN) -> Ints:
    """A whole number below `count` for each seed."""
    return (mix(seeds, draw) % np.uint64(count)).astype(np.int64)


def draw_arms(seeds: Array, draw: int, ppm: Ints) -> Ints:
    """A position in each row of `ppm`. The number of a period's draw is that period."""
    ticket, arms = tickets(seeds, draw), np.zeros(len(seeds), np.uint8)
    for arm in range(ppm.shape[1] - 1):
        ticket -= ppm[:, arm]
        arms += ticket >= 0
    return arms


def first_arms(seeds: Array, arms: int) -> Ints:
    return draw_arms(seeds, FIRST_DRAW, even_ppm(len(seeds), arms))


def held_out(seeds: Array, holdout: float | Floats) -> Mask:
    held: Mask = tickets(seeds, _HOLDOUT_DRAW) < np.rint(holdout * CERTAIN)
    return held
