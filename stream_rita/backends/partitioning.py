"""Says which shard and partition an individual belongs to."""

from collections.abc import Callable
from itertools import repeat

import numpy as np
from confluent_kafka import murmur2

from stream_rita.core.arrays import Ints


def shard_of(individual: str, shards: int) -> int:
    """The shard that Java's partitioner sends this key to, for any multiple of `shards` partitions."""
    return murmur2(individual.encode(), shards)


def partitions_of(individuals: list[str], count: int) -> Ints:
    """Where Java's partitioner sends a record with each of these keys."""
    return np.fromiter(map(murmur2, map(str.encode, individuals), repeat(count)), np.int64, len(individuals))


def ownership(shard: int, shards: int) -> Callable[[str], bool]:
    """A test of whether an individual belongs to this shard."""
    return lambda individual: shard_of(individual, shards) == shard
