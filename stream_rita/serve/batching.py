"""Reads arms from Redis without blocking the event loop, and combines requests that arrive together."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import islice

import structlog

from stream_rita.backends.partitioning import shard_of
from stream_rita.backends.redis.lookups import Answer, Lookups, Question
from stream_rita.backends.redis.store import MOST_READ_AT_ONCE
from stream_rita.core.errors import RitaError, Unavailable
from stream_rita.core.state.lookup import Arm

REDIS_TIMEOUT_S = 1.0
ANSWER_TIMEOUT_S = 2.0  # This also covers waits that a socket timeout does not, such as a hung DNS query.

logger = structlog.get_logger()


class BatchedLookups:
    """Holds a queue and a thread for each shard, so that a shard whose Redis node hangs delays no other."""

    def __init__(self, lookups: Lookups) -> None:
        self._queues = [_ShardQueue(lookups, shard) for shard in range(lookups.shards)]

    async def arms(self, question: Question) -> dict[str, Arm]:
        """The arms by experiment. Raises Refused for one that the project does not have."""
        return await self._queues[shard_of(question.individual, len(self._queues))].answer(question)

    async def is_ready(self) -> bool:
        """Whether any shard can be looked up.

        Every replica of this service reads the same Redis. If one missing shard made them unready, a load
        balancer would drop them all, and individuals on the other shards would get no answer either.
        """
        for ready in asyncio.as_completed([queue.is_ready() for queue in self._queues]):
            if await ready:
                return True
        return False


class _ShardQueue:
    """Holds the requests that wait for one shard. Those that arrive during a read share the next one."""

    def __init__(self, lookups: Lookups, shard: int) -> None:
        self._lookups, self._shard = lookups, shard
        self._thread = ThreadPoolExecutor(1)
        self._waiting: dict[asyncio.Future[dict[str, Arm]], Question] = {}
        self._reading: asyncio.Task[None] | None = None
        self._failing = False

    async def is_ready(self) -> bool:
        with suppress(RitaError):
            await self.answer(Question("", experiments=()))
            return True
        return False

    async def answer(self, question: Question) -> dict[str, Arm]:
        answer: asyncio.Future[dict[str, Arm]] = asyncio.get_running_loop().create_future()
        self._waiting[answer] = question
        self._reading = self._reading or asyncio.create_task(self._read())
        try:
            async with asyncio.timeout(ANSWER_TIMEOUT_S):
                return await answer
        except TimeoutError:
            raise Unavailable("Redis does not answer. Check redis.url, and that the server is up.") from None
        finally:
            self._waiting.pop(answer, None)

    async def _read(self) -> None:
        while self._waiting:
            batch = list(islice(self._waiting, MOST_READ_AT_ONCE))
            read = partial(self._lookups.answer_on, self._shard, list(map(self._waiting.pop, batch)))
            answers: Sequence[Answer | Exception]
            try:
                answers = await asyncio.get_running_loop().run_in_executor(self._thread, read)
                self._log_change(None)
            except Exception as error:  # Each request raises it.
                answers = [error] * len(batch)
                self._log_change(error)
            for waiting, answer in zip(batch, answers, strict=True):
                if waiting.done():  # It has timed out.
                    continue
                if isinstance(answer, Exception):
                    waiting.set_exception(answer)
                else:
                    waiting.set_result(answer)
        self._reading = None

    def _log_change(self, error: BaseException | None) -> None:
        if error and not self._failing:
            logger.warning("Lookups are failing.", shard=self._shard, cause=str(error))
        elif self._failing and not error:
            logger.info("Lookups work again.", shard=self._shard)
        self._failing = error is not None
