"""Freezes the current format: `python -m tests.frozen`. It never overwrites an archive.

A real worker and relay run the story on real servers, so the archive holds just what this release stores.
"""

import sys
import tempfile
import uuid
from contextlib import closing
from pathlib import Path

from stream_rita.core.formats.packing import FORMAT_VERSION
from stream_rita.local import local_servers
from tests.frozen.archive import FOLDER, OUTPUTS, Archive, answers_of, copy_topics
from tests.frozen.story import NAMES, Story, first_tables
from tests.support.live import Live, changed_program

SHARDS = 2
WITHOUT_SNAPSHOTS = changed_program(
    "from stream_rita.worker.snapshots import Snapshots", "Snapshots.is_due = lambda *_: False"
)


def redis_when_caught_up(live):
    log = live.connection.log

    def is_caught_up():
        positions = [header.position for header in live.connection.headers() if header]
        read = {p: offset for position in positions for p, offset in position.outcomes.items()}
        last = {message.partition(): message.offset() for message in live.messages("outcomes")}
        return [position.control for position in positions] == [log.ends("control", [0])[0]] * SHARDS and all(
            read[p] > offset for p, offset in last.items()
        )

    live.wait_until(is_caught_up)
    return {key.decode(): fields for key, fields in live.redis_bytes().items()}


def input_since(earlier, later):
    rows = (
        (topic, p, timestamp_ms, value)
        for topic in ("outcomes", "control")
        for p, partition in enumerate(later[topic])
        for timestamp_ms, value, _ in partition[len(earlier[topic][p]) :]
    )
    return sorted(rows, key=lambda row: row[2])


def freeze(live):
    story, worker = Story(live), live.worker().ready()
    live.start("relay").ready()
    story.until_the_older_checkpoint()
    older_redis = redis_when_caught_up(live)
    story.until_the_snapshot()
    redis_when_caught_up(live)
    assert worker.stop() == 0

    print("Wrote the snapshots.", flush=True)
    worker = live.worker(config=story.config_path, program=WITHOUT_SNAPSHOTS).ready()
    story.until_the_freeze()
    redis = redis_when_caught_up(live)
    worker.kill()  # So that the journal goes on past the snapshots.
    topics, answers = copy_topics(live.connection.log), answers_of(live.connection.stores, NAMES)
    bookmarks = {message.key(): message.value() for message in live.messages("bookmarks")}
    live.run("backup", backup := live.directory / "backup")

    print("Copied the topics, Redis and a backup.", flush=True)
    live.worker(config=story.config_path).ready()
    story.after_the_freeze()
    redis_when_caught_up(live)
    return Archive(
        settings={"project": {"name": live.name, "shards": SHARDS}} | first_tables(live.name),
        topics=topics,
        redis=redis,
        older_redis=older_redis,
        sequel=input_since(topics, copy_topics(live.connection.log)),
        published={topic: [message.value() for message in live.messages(topic)] for topic in OUTPUTS},
        topic_ids={topic: info.id for topic, info in live.connection.log.describe().items()},
        answers=answers,
        bookmarks=list(bookmarks.values()),
        backup=backup.read_bytes(),
    )


folder, name = FOLDER / f"format-{FORMAT_VERSION}", f"frozen-{uuid.uuid4().hex[:6]}"
if folder.exists():
    sys.exit(f"Format {FORMAT_VERSION} is frozen already. Raise FORMAT_VERSION to change what is stored.")
print("Starting Kafka and Redis.", flush=True)
with (
    local_servers() as servers,
    tempfile.TemporaryDirectory() as directory,
    closing(Live(servers, Path(directory), first_tables(name), name=name, shards=SHARDS)) as live,
):
    archive = freeze(live)
folder.mkdir()
archive.write(path := folder / "project.msgpack.gz")
print(f"Wrote {path}, of {path.stat().st_size:,} bytes.")
