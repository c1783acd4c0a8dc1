"""Looks arms up in Redis, for `serve` and the Python client."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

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
    individual: str
    # None asks for all of them. A None among them is the one with the project's name.
    experiments: Sequence[str | None] | None = (None,)
    attributes: Attributes | None = None


Answer = dict[str, Arm] | Refused  # By experiment, or the refusal of one that the project does not have.


def arms_in(answer: Answer) -> dict[str, Arm]:
    if isinstance(answer, Refused):
        raise answer
    return answer


class _Known(NamedTuple):
    notice: bytes
    tag: bytes
    reader: ArmReader
    start: bytes  # Of the notice, if that is large and can be told by it.


class Lookups:
    """Holds each shard's store, and a reader for the directory that Redis last gave for that shard.

    It connects on first use. It takes no lock, so it is safe to share across threads and forks.
    """

    def __init__(self, config: Config, timeout_s: float) -> None:
        self._config, self._timeout_s, self.shards = config, timeout_s, config.shards
        self._stores: list[RedisStore] = []
        self._known: dict[int, _Known] = {}  # By shard.

    def answer(self, questions: Sequence[Question]) -> list[Answer]:
        by_shard: dict[int, list[int]] = {}
        for position, question in enumerate(questions):
            by_shard.setdefault(shard_of(question.individual, self.shards), []).append(position)
        answers: dict[int, Answer] = {}
        for shard, positions in by_shard.items():
            answers.update(
                zip(positions, self.answer_on(shard, [questions[at] for at in positions]), strict=True)
            )
        return [answers[position] for position in range(len(questions))]

    def answer_on(self, shard: int, questions: Sequence[Question]) -> list[Answer]:
        """Raises unless the shard is ready, even without questions. The readiness probe relies on that."""
        answers: list[Answer] = []
        for start in range(0, len(questions) or 1, MOST_READ_AT_ONCE):
            part = questions[start : start + MOST_READ_AT_ONCE]
            individuals = [question.individual for question in part]
            reader, records = self._read(shard, individuals)
            names, rows, refusals = reader.experiments, list[Sequence[int]](), dict[int, Refused]()
            for position, question in enumerate(part):
                try:
                    rows.append(
                        range(len(names))
                        if question.experiments is None
                        else reader.rows_of(question.experiments)
                    )
                except Refused as refused:
                    rows.append(())
                    refusals[position] = refused
            found = reader.arms(individuals, records, rows, [question.attributes for question in part])
            for position, (wanted, arms) in enumerate(zip(rows, found, strict=True)):
                answers.append(
                    refusals.get(position) or dict(zip(map(names.__getitem__, wanted), arms, strict=True))
                )
        return answers

    def directory(self) -> Directory:
        """The project as lookups now see it."""
        return self._read(0, [])[0].directory

    def _read(self, shard: int, individuals: list[str]) -> tuple[ArmReader, list[bytes | None]]:
        if not self._stores:
            client = connect_redis(self._config, self._timeout_s)
            self._stores = [RedisStore(client, self._config.name, number) for number in range(self.shards)]
        known = self._known.get(shard)
        found = self._stores[shard].look_up(individuals, *((known.tag, known.start) if known else ()))
        if known and found.notice == known.start:
            found = found._replace(notice=known.notice)
        if found.notice is None or (found.tag is None and found.notice[0] != OLDEST_FORMAT):
            if shard:
                with suppress(Unavailable):
                    self._read(0, [])  # Raises if the project has fewer shards than this config.
            raise Unavailable(
                f"Redis does not hold shard {shard} of {self._config.name}. "
                "Start `stream-rita worker`, or let it finish recovering."
            )
        if known is None or (known.notice, known.tag) != (found.notice, found.tag or b""):
            known = self._known[shard] = self._unpacked(found, found.notice, known)
        return known.reader, found.records

    def _unpacked(self, found: Found, packed_notice: bytes, known: _Known | None) -> _Known:
        if packed_notice[0] == OLDEST_FORMAT:
            directory, notice = format1.unpack_notice(packed_notice)
        else:
            notice = unpack(packed_notice, Notice, "The checkpoint in Redis")
        if found.directory:
            directory = unpack(found.directory, Directory, "The directory in Redis")
        elif found.tag and known:
            directory = known.reader.directory
        refuse_fixed_changes(self._config, directory.project)
        start = packed_notice[:NOTICE_START] if notice.digest else b""
        return _Known(packed_notice, found.tag or b"", ArmReader(directory, notice), start)
