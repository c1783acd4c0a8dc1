"""Looks arms up in Redis, for `serve` and the Python client."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from stream_rita.backends.connection import refuse_fixed_changes
from stream_rita.backends.partitioning import shard_of
from stream_rita.backends.redis.client import connect_redis
from stream_rita.backends.redis.store import MOST_READ_AT_ONCE, Found, RedisStore
from stream_rita.config import Config
from stream_rita.core.errors import Unavailable
from stream_rita.core.events.fields import Refused
from stream_rita.core.formats import format1
from stream_rita.core.formats.directory import NOTICE_START, Directory, Notice
from stream_rita.core.formats.packing import OLDEST_FORMAT, unpack
from stream_rita.core.state.gate import Attributes
from stream_rita.core.state.lookup import Arm, ArmReader


class Question(NamedTuple):
    """One request for an individual's arms."""

    individual: str
    experiments: tuple[str, ...] | None  # None asks for all of them.
    attributes: Attributes | None = None


Answer = dict[str, Arm] | Refused  # The arms by experiment, or the refusal of an unknown experiment.


def batches_by_shard(individuals: Sequence[str], shards: int) -> Iterator[tuple[int, list[int]]]:
    """Gives a shard and the positions of some of its individuals, as many as one call to Redis may read."""
    by_shard: defaultdict[int, list[int]] = defaultdict(list)
    for at, individual in enumerate(individuals):
        by_shard[shard_of(individual, shards)].append(at)
    for shard, positions in by_shard.items():
        for start in range(0, len(positions), MOST_READ_AT_ONCE):
            yield shard, positions[start : start + MOST_READ_AT_ONCE]


class _ShardView(NamedTuple):
    """The notice and the directory's tag that Redis last gave for a shard, and the reader built from them."""

    notice: bytes
    tag: bytes
    reader: ArmReader
    start: bytes  # The notice's first bytes, if they hold its digest. Redis then need not send it again.


class Lookups:
    """Holds each shard's store, and a reader for the directory that Redis last gave for that shard.

    It connects on first use. It takes no lock, so it is safe to share across threads and forks.
    """

    def __init__(self, config: Config, timeout_s: float) -> None:
        self._config, self._timeout_s, self.shards = config, timeout_s, config.shards
        self._stores: list[RedisStore] = []
        self._views: dict[int, _ShardView] = {}  # By shard.

    def arms(
        self,
        individuals: Sequence[str],
        experiments: Sequence[str | None],
        contexts: Sequence[Attributes | None],
    ) -> list[list[Arm]]:
        """For each experiment, the arms of all these individuals. None is the one with the project's name."""
        found: list[list[Any]] = [[None] * len(individuals) for _ in experiments]
        for shard, positions in batches_by_shard(individuals, self.shards):
            names = [individuals[at] for at in positions]
            reader, records = self._read(shard, names)
            arms = reader.arms(
                names, records, reader.rows_of(experiments), [contexts[at] for at in positions]
            )
            for number, column in enumerate(found):
                for at, arm in zip(positions, arms[number :: len(found)], strict=True):
                    column[at] = arm
        return found

    def all_arms(self, individual: str, context: Attributes | None) -> dict[str, Arm]:
        """One individual's arm in every experiment."""
        reader, records = self._read(shard_of(individual, self.shards), [individual])
        arms = reader.arms([individual], records, range(len(names := reader.experiments)), [context])
        return dict(zip(names, arms, strict=True))

    def answer_on(self, shard: int, questions: Sequence[Question]) -> list[Answer]:
        """Answers up to `MOST_READ_AT_ONCE` questions about one shard's individuals, in one round trip."""
        reader, records = self._read(shard, [question.individual for question in questions])
        alike: dict[tuple[str, ...] | None, list[int]] = {}
        for at, question in enumerate(questions):
            alike.setdefault(question.experiments, []).append(at)
        answers: dict[int, Answer] = {}
        for experiments, positions in alike.items():
            names = reader.experiments if experiments is None else experiments
            try:
                rows = reader.rows_of(names)
            except Refused as refused:
                answers |= dict.fromkeys(positions, refused)
                continue
            individuals, _, contexts = zip(*(questions[at] for at in positions), strict=True)
            arms = iter(reader.arms(individuals, [records[at] for at in positions], rows, contexts))
            answers |= {at: dict(zip(names, arms, strict=False)) for at in positions}
        return [answers[at] for at in range(len(questions))]

    def directory(self) -> Directory:
        """The project as lookups now see it."""
        return self._read(0, [])[0].directory

    def _read(self, shard: int, individuals: list[str]) -> tuple[ArmReader, list[bytes | None]]:
        if not self._stores:
            client = connect_redis(self._config, self._timeout_s)
            self._stores = [RedisStore(client, self._config.name, number) for number in range(self.shards)]
        view = self._views.get(shard)
        found = self._stores[shard].look_up(individuals, *((view.tag, view.start) if view else ()))
        if view and found.notice == view.start:
            found = found._replace(notice=view.notice)
        if found.notice is None or (found.tag is None and found.notice[0] != OLDEST_FORMAT):
            if shard:
                with suppress(Unavailable):
                    self._read(0, [])  # Raises if the project has fewer shards than this config.
            raise Unavailable(
                f"Redis does not hold shard {shard} of {self._config.name}. "
                "Start `stream-rita worker`, or let it finish recovering."
            )
        if view is None or (view.notice, view.tag) != (found.notice, found.tag or b""):
            view = self._views[shard] = self._unpacked(found, found.notice, view)
        return view.reader, found.records

    def _unpacked(self, found: Found, packed_notice: bytes, view: _ShardView | None) -> _ShardView:
        if packed_notice[0] == OLDEST_FORMAT:
            directory, notice = format1.unpack_notice(packed_notice)
        else:
            notice = unpack(packed_notice, Notice, "The checkpoint in Redis")
        if found.directory:
            directory = unpack(found.directory, Directory, "The directory in Redis")
        elif found.tag and view:
            directory = view.reader.directory
        refuse_fixed_changes(self._config, directory.project)
        start = packed_notice[:NOTICE_START] if notice.digest else b""
        return _ShardView(packed_notice, found.tag or b"", ArmReader(directory, notice), start)
