"""What a checkpoint and a snapshot both hold beside the individuals."""

import msgspec

from stream_rita.core.state.assignment import ShardState


class Position(msgspec.Struct):
    """The next offset to read in each of a shard's inputs."""

    journal: int = 0
    control: int = 0
    outcomes: dict[int, int] = {}
    peers: dict[int, int] = {}  # In the other shards' journal partitions.
    topic_ids: dict[str, str] = {}


class Header(msgspec.Struct, rename={"state": "standing"}):
    position: Position
    state: ShardState
    keys: int  # How many individuals and tombstones go with it.
    time_s: float
    close_duration_s: float | None
    rules: int = 1
