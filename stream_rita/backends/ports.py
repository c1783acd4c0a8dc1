"""What a shard needs from its log and its store. Kafka and Redis provide it, and so do the test doubles."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

from stream_rita.core.errors import Unavailable
from stream_rita.core.formats.checkpoint import Fields
from stream_rita.core.formats.outputs import Messages
from stream_rita.core.records import Records, Topic


class TopicInfo(NamedTuple):
    id: str  # Changes when the topic is deleted and made again.
    partitions: int


class Reader(Protocol):
    """Reads committed records from some partitions of one topic."""

    def follow(self, partition: int, offset: int) -> None: ...

    def read(self, timeout_s: float) -> dict[int, Records]:
        """The next records, by partition. Raises Unavailable if an offset is no longer in the log."""

    def positions(self) -> dict[int, int]:
        """The offset that each partition has been read up to, past markers and aborted records."""

    def pause(self, partition: int, paused: bool) -> None: ...

    def close(self) -> None: ...


class Log(Protocol):
    """A project's topics. Any call may raise Unavailable."""

    def describe(self) -> dict[Topic, TopicInfo]: ...

    def starts(self, topic: Topic, partitions: Iterable[int]) -> dict[int, int]: ...

    def ends(self, topic: Topic, partitions: Iterable[int]) -> dict[int, int]:
        """High watermarks, which count open transactions."""

    def stable_ends(self, topic: Topic, partitions: Iterable[int]) -> dict[int, int]:
        """Last stable offsets, up to which a read never waits for a transaction."""

    def offsets_at(self, topic: Topic, partitions: Iterable[int], time_ms: int) -> dict[int, int]:
        """The first offsets dated at or after this time, or the stable end where there is none."""

    def trim(self, topic: Topic, partition: int, offset: int) -> None:
        """Deletes the records before this offset."""

    def reader(self, topic: Topic) -> Reader: ...

    def writer(self, shard: int) -> "Writer":
        """Fences the shard's last writer, and ends its open transaction, before it returns."""


class Writer(Protocol):
    """One shard's transactional producer. After an error, only `close` is safe."""

    def publish(self, topic: Topic, messages: Messages) -> None: ...

    def append(self, topic: Topic, values: Iterable[bytes]) -> None:
        """Like `publish`, for a topic that has a partition for each shard: writes to this shard's."""

    def commit(self, journal: list[bytes]) -> int:
        """Commits what was published with these journal entries, and returns the journal's next offset.

        The journal has reached that offset by then, so no checkpoint is ever ahead of it.
        """

    def note_progress(self, offsets: dict[int, int]) -> None:
        """Tells lag dashboards how far `.outcomes` is read. Nothing depends on it."""

    def close(self) -> None: ...


class Stamp(NamedTuple):
    """Names one checkpoint."""

    journal_id: str
    epoch: int  # The journal offset at which its writer took the shard.
    sequence: int


class Stored(NamedTuple):
    stamp: Stamp
    header: bytes


class Listing(NamedTuple):
    """A packed `Directory`, with the place in `.control` that it is of."""

    control_id: str
    offset: int
    directory: bytes


class Superseded(Unavailable):
    """A later owner of the shard has written to the store."""


class RolledBack(Unavailable):
    """The store no longer holds what this writer last left there."""


class Moved(Unavailable):
    """The checkpoint changed, or was being folded in, while it was read."""


class Store(Protocol):
    """One shard's checkpoint. Any call may raise Unavailable, and may have taken effect all the same."""

    def of_shard(self, shard: int) -> "Store":
        """The store of another shard of this experiment."""

    def settle(self) -> None:
        """Finishes a write that was marked complete. Anyone may."""

    def head(self) -> Stored | None:
        """The checkpoint that the records belong to; None if there is none. Raises Moved during a fold."""

    def scan(self, stamp: Stamp) -> Iterator[dict[bytes, bytes]]:
        """This checkpoint's records, in chunks. Raises Moved if the store no longer holds just that."""

    def write(
        self,
        stamp: Stamp,
        base: Stamp | None,
        chunks: Iterable[Fields],
        header: bytes,
        notice: bytes,
        listing: Listing | None = None,
    ) -> None:
        """Applies changes to checkpoint `base`, or replaces everything if it is None. All or nothing.

        It first directs lookups to `listing`, so that they know every arm that a record names.
        """

    def direct(self, listing: Listing) -> None:
        """Gives lookups this directory, unless they have a later one. Anyone may."""

    def is_ready(self, stamp: Stamp, keys: int) -> bool:
        """Whether lookups are being served from this checkpoint, and all its keys are there."""

    def withdraw(self) -> None:
        """Stops lookups until the next write."""
