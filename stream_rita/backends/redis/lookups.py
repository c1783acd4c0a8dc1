"""Looks arms up in Redis, for `serve` and the Python client."""

from stream_rita.backends.connection import refuse_fixed_changes
from stream_rita.backends.partitioning import shard_of
from stream_rita.backends.redis.client import connect_redis
from stream_rita.backends.redis.store import MOST_READ_AT_ONCE, RedisStore
from stream_rita.config import Config
from stream_rita.core.errors import Unavailable
from stream_rita.core.formats.checkpoint import Notice
from stream_rita.core.formats.packing import unpack
from stream_rita.core.state.lookup import Arm, ArmReader


class Lookups:
    """Holds each shard's store, and a reader for the settings that Redis last gave for that shard.

    It connects on first use. It takes no lock, so it is safe to share across threads and forks.
    """

    def __init__(self, config: Config, timeout_s: float) -> None:
        self._config, self._timeout_s = config, timeout_s
        self.shards = config.experiment.shards
        self._stores: list[RedisStore] = []
        self._readers: dict[int, tuple[bytes, ArmReader]] = {}  # By shard: the packed notice and its reader.

    def arms(self, individuals: list[str]) -> dict[str, Arm]:
        by_shard: dict[int, list[str]] = {}
        for individual in individuals:
            by_shard.setdefault(shard_of(individual, self.shards), []).append(individual)
        found: dict[str, Arm] = {}
        for shard, names in by_shard.items():
            found |= self.arms_on(shard, names)
        return found

    def arms_on(self, shard: int, individuals: list[str]) -> dict[str, Arm]:
        """Raises unless the shard is ready, even for an empty list. The readiness probe relies on that."""
        found: dict[str, Arm] = {}
        for start in range(0, len(individuals) or 1, MOST_READ_AT_ONCE):
            part = individuals[start : start + MOST_READ_AT_ONCE]
            notice, records = self._store(shard).look_up(part)
            found.update(zip(part, self._reader(shard, notice).arms(part, records), strict=True))
        return found

    def _store(self, shard: int) -> RedisStore:
        if not self._stores:
            client, name = connect_redis(self._config, self._timeout_s), self._config.experiment.name
            self._stores = [RedisStore(client, name, number) for number in range(self.shards)]
        return self._stores[shard]

    def _reader(self, shard: int, packed: bytes | None) -> ArmReader:
        if packed is None:
            if shard and (first := self._store(0).look_up([])[0]):
                self._reader(0, first)  # Raises if the experiment has fewer shards than this config.
            raise Unavailable(
                f"Redis does not hold shard {shard} of {self._config.experiment.name}. "
                "Start `stream-rita worker`, or let it finish recovering."
            )
        latest = self._readers.get(shard)
        if latest is None or latest[0] != packed:
            notice: Notice = unpack(packed, Notice, "The checkpoint in Redis")
            refuse_fixed_changes(self._config.experiment, notice.experiment)
            latest = self._readers[shard] = packed, ArmReader(notice)
        return latest[1]
