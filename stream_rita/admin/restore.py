"""Puts a backup into an empty project, with the number of shards that the config asks for.

It first marks every shard's journal. A worker refuses a marked journal that has no snapshot, and all the
snapshots come last, in one transaction. So no worker goes live on part of a backup.
"""

import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import msgspec

from stream_rita.admin.backup_file import BackupReader, reading
from stream_rita.admin.backup_shards import NewShards
from stream_rita.backends.connection import Connection
from stream_rita.backends.inbox import read_batches, read_last
from stream_rita.backends.kafka import KafkaLog
from stream_rita.backends.kafka.publishing import Publisher
from stream_rita.backends.kafka.relay_position import Position, restore_position
from stream_rita.backends.kafka.topics import Topics
from stream_rita.backends.kafka.writer import JournalPublisher, ShardOutput
from stream_rita.backends.snapshots import latest_trailer, write_snapshot
from stream_rita.config import Config
from stream_rita.core.errors import RitaError
from stream_rita.core.events.commands import Settings
from stream_rita.core.formats.backup import Contents, Individuals, Past, Published
from stream_rita.core.formats.header import Header
from stream_rita.core.formats.journal import Snapshotted
from stream_rita.core.formats.packing import RULES_VERSION, pack
from stream_rita.core.settings import MOST_SHARDS
from stream_rita.core.shard import Shard
from stream_rita.replica import continuity
from stream_rita.replica.together import OnProgress, finish

COMMIT_BYTES = 64 * 1024 * 1024  # A long history would outlast one transaction, so it is committed in parts.
_MARK = pack(Snapshotted())


class Restored(NamedTuple):
    contents: Contents
    relay_resumes: bool  # False if the backup's relay read a topic that this cluster does not have.


def restore(connection: Connection, path: Path, on_progress: OnProgress) -> Restored:
    """Checks the file and the project before it writes anything. If it is interrupted, run it again."""
    with reading(path, on_progress) as backup:
        config, log, contents = connection.config, connection.log, backup.contents
        shards = NewShards(contents.states, config.shards)
        settings = shards.timeline.recorded
        assert settings
        _refuse_other_project(config, contents, settings)
        _refuse_workers(log)
        if log.describe(["journal"]):  # An earlier run's last commit may be readable only in part.
            with closing(JournalPublisher(log, "restore", 0)) as earlier:
                earlier.finish_last()
        is_written = _is_written(connection)
        # A relay waits for the topics, so its position must be there before them.
        resumes = restore_position(log, config, msgspec.json.decode(contents.relay, type=Position))
        if not is_written:
            _create_topics(connection, settings)
            with closing(JournalPublisher(log, "restore", 0)) as publisher:
                _begin(publisher, config.shards)
                _copy(backup, publisher, shards)
                _write_snapshots(publisher, shards.shards, on_progress)
        connection.command(settings)  # Whoever follows `.control` looks for a snapshot once it has a record.
    return Restored(contents, resumes)


def _refuse_other_project(config: Config, contents: Contents, settings: Settings) -> None:
    if contents.rules > RULES_VERSION:
        raise RitaError("A later release of stream-rita wrote this backup. Upgrade this one.")
    if changes := config.settings.project.fixed_changes(settings.project):
        raise RitaError(
            f"The config does not fit the backup: {changes}. Of the fixed settings, only shards may differ."
        )


def _refuse_workers(log: KafkaLog) -> None:
    if log.workers():
        raise RitaError(f"Workers are running {log.clients.name}, so nothing was restored. Stop them first.")


def _is_written(connection: Connection) -> bool:
    """Whether an earlier run stopped just before its last step. Raises unless the project may be written."""
    log, topics = connection.log, connection.log.describe()
    if any(connection.stores[0].of_shard(shard).inspect([])[0] for shard in range(MOST_SHARDS)):
        raise _not_empty(log, "Redis")
    if "journal" in topics and _count_marks(log):
        count = connection.config.shards
        trailers = [latest_trailer(log, shard) for shard in range(topics["snapshots"].partitions)]
        found = [trailer.header.state.timeline.project.shards for trailer in trailers if trailer]
        if found and (found != [count] * count or log.ends("control", [0])[0]):
            raise _not_empty(log, log.clients.topic("snapshots"))
        return bool(found)
    for topic, info in topics.items():
        if any(read_last(log, topic, partition) for partition in range(info.partitions)):
            raise _not_empty(log, log.clients.topic(topic))
    return False


def _count_marks(log: KafkaLog) -> int:
    """How many entries a restore has written to the journal. Raises if a worker has ever written there."""
    partitions, count = range(log.describe()["journal"].partitions), 0
    starts, ends = log.starts("journal", partitions), log.stable_ends("journal", partitions)
    with closing(read_batches(log, "journal", starts, ends)) as batches:
        for records in batches:
            if any(starts.values()) or set(records.values) - {_MARK}:
                raise _not_empty(log, log.clients.topic("journal"))
            count += len(records)
    return count


def _not_empty(log: KafkaLog, where: str) -> RitaError:
    return RitaError(
        f"{where} already holds data of {log.clients.name}, and a restore overwrites nothing. "
        "Connect to other servers, or run `stream-rita destroy` first."
    )


def _create_topics(connection: Connection, settings: Settings) -> None:
    """They get the retention that the project recorded, whatever the config says."""
    config = connection.config
    days = settings.retention_days or config.topics.retention_days or "unlimited"
    table = config.topics.model_copy(update={"retention_days": days})
    topics = Topics(connection.log, config.model_copy(update={"topics": table}))
    topics.create_missing()
    continuity.current_topics(connection.log, config.settings.project, {})
    topics.refuse_compacted(found := topics.settings())
    topics.mend(found, settings)


def _begin(publisher: Publisher, count: int) -> None:
    """Marks the journals, and deletes the history that an interrupted run committed."""
    log = publisher.log
    publisher.settle()
    for shard in range(count):
        publisher.write("journal", _MARK, partition=shard)
    publisher.commit()
    if end := log.ends("history", [0])[0]:
        log.trim("history", 0, end)


def _copy(backup: BackupReader, publisher: Publisher, shards: NewShards) -> None:
    """Writes the history and the output records, and fills the new shards.

    Output records are committed only with the snapshots, so that apps never see a second run repeat one.
    """
    open_bytes, published = 0, False
    for section in backup.sections():
        match section:
            case Past(block):
                # Partitions are read one after another, so the old history comes before anyone's new one.
                publisher.write("history", block, partition=0)
                open_bytes += len(block)
                if open_bytes >= COMMIT_BYTES and not published:
                    publisher.commit()
                    open_bytes = 0
            case Published(topic, keys, values):
                publisher.write_all(topic, keys, values)
                published = True
            case Individuals(old_shard, chunk):
                shards.add(old_shard, chunk)
    publisher.manifest()  # Waits for the brokers, because each snapshot notes where the output topics end.


def _write_snapshots(publisher: JournalPublisher, shards: list[Shard], on_progress: OnProgress) -> None:
    log, now_s, count = publisher.log, time.time(), len(shards)
    topics = log.describe()
    for number, shard in enumerate(shards):
        on_progress("Writing the snapshots", number, count)
        position = continuity.first_position(log, topics, range(number, topics["outcomes"].partitions, count))
        header = Header(position, shard.state, shard.keys, now_s, None, RULES_VERSION)
        finish(write_snapshot(log, _SharedTransaction(publisher, number), shard, header, now_s))
    # A worker that began before the journal was marked would have started from nothing.
    _refuse_workers(log)
    _count_marks(log)
    publisher.commit_with([_MARK])


class _SharedTransaction(ShardOutput):
    """A shard's `Writer` that leaves the commit to its caller, so that all the shards can share one."""

    def commit(self, journal: list[bytes]) -> int:
        self.append("journal", journal)
        return 0  # A restored shard reads its journal from the start.

    def note_progress(self, offsets: dict[int, int]) -> None:
        """It reads no outcomes."""

    def close(self) -> None:
        """The publisher is its caller's."""
