"""Randomness as a pure function of salt, individual and period. All of it is stored format."""

from collections.abc import Sequence

import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from stream_rita.core.arrays import Array, Floats, Ints, Mask

CERTAIN = 1_000_000  # Chances are whole millionths, so a published probability is exact.
_HOLDOUT_DRAW = 1 << 40  # No period gets this far, so the holdout's draw is independent of all others.


def seeds_of(salt: str, individuals: Sequence[str]) -> Array:
    key = xxh3_64_intdigest(salt.encode())
    return np.array([xxh3_64_intdigest(name.encode(), key) for name in individuals], np.uint64)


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


def draw_arms(seeds: Array, period: int, ppm: Ints) -> Ints:
    """The arm drawn for `period`. Period 0 draws the first arm."""
    ticket = (mix(seeds, period) % CERTAIN).astype(np.int64)
    arms = np.zeros(len(seeds), np.uint8)
    for arm in range(ppm.shape[1] - 1):
        ticket -= ppm[:, arm]
        arms += ticket >= 0
    return arms


def first_arms(seeds: Array, arms: int) -> Ints:
    return draw_arms(seeds, 0, even_ppm(len(seeds), arms))


def held_out(seeds: Array, holdout: float) -> Mask:
    if not holdout:
        return np.zeros(len(seeds), bool)
    return mix(seeds, _HOLDOUT_DRAW) % CERTAIN < round(holdout * CERTAIN)
