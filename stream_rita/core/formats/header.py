"""What a checkpoint and a snapshot both hold beside the individuals."""

from copy import deepcopy
from typing import Self

import msgspec

from stream_rita.core.state.counts import ShardState


class Position(msgspec.Struct):
    """The next offset to read in each of a shard's inputs."""

    journal: int = 0
    control: int = 0
    outcomes: dict[int, int] = {}
    peers: dict[int, int] = {}  # In the other shards' journal partitions.
    topic_ids: dict[str, str] = {}


class Header(msgspec.Struct):
    position: Position
    state: ShardState
    keys: int  # How many individuals and tombstones go with it.
    time_s: float
    close_duration_s: float | None
    rules: int

    def copied(self) -> Self:
        """A copy that does not change as the shard goes on."""
        return msgspec.structs.replace(self, position=deepcopy(self.position), state=self.state.copied())
