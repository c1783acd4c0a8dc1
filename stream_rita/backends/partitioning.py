"""Says which shard an individual belongs to."""

from collections.abc import Callable

from confluent_kafka import murmur2


def shard_of(individual: str, shards: int) -> int:
    """The shard that Java's partitioner sends this key to, for any multiple of `shards` partitions."""
    return murmur2(individual.encode(), shards)


def ownership(shard: int, shards: int) -> Callable[[str], bool]:
    """A test of whether an individual belongs to this shard."""
    return lambda individual: shard_of(individual, shards) == shard
