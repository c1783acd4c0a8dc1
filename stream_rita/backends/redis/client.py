"""Connects to Redis, on one server, a cluster or through Sentinel, and explains its errors."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import redis
import structlog
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.exceptions import AuthenticationError, NoPermissionError, RedisClusterException, RedisError
from redis.retry import Retry
from redis.sentinel import MasterNotFoundError, Sentinel, SentinelConnectionPool

from stream_rita.config import Config, RedisConfig
from stream_rita.core.errors import RitaError, Unavailable

TIMEOUT_S = 10.0
CHECK_ROLE_EVERY_S = 1.0
RECONNECT_EVERY_S = 30.0

Client = redis.Redis | redis.RedisCluster


@contextmanager
def redis_errors() -> Iterator[None]:
    """Turns redis-py's errors into `Unavailable`, with the remedy."""
    try:
        yield
    except MasterNotFoundError:  # Its message can quote the sentinels' passwords.
        raise Unavailable(
            "No sentinel knows a working primary. If that outlasts a failover, check redis.sentinel_service, "
            "and the addresses and passwords in redis.sentinels."
        ) from None
    except NoPermissionError as error:
        raise Unavailable(
            f"Redis refused us ({error}). Grant the user in redis.url the rights that docs/servers.md lists."
        ) from None
    except AuthenticationError as error:
        raise Unavailable(f"Redis refused us ({error}). Check the user and password in redis.url.") from None
    except redis.OutOfMemoryError:
        raise Unavailable("Redis is full. Raise its maxmemory, or free some of it.") from None
    except redis.ReadOnlyError:
        raise Unavailable(
            "Redis is a read-only replica. If that lasts, point redis.url at the primary."
        ) from None
    except (RedisError, RedisClusterException) as error:
        # Redis quotes the arguments of a command that it does not know, and those of HELLO hold the password.
        why = str(error).partition(", with args")[0]
        raise Unavailable(f"Redis failed ({why}). Check redis.url, and that the server is up.") from None


def connect_redis(config: Config, timeout_s: float = TIMEOUT_S) -> Client:
    """Asks the server whether it is part of a cluster, so that the same kind of URL works for both."""
    url = config.redis.url.get_secret_value()
    options: dict[str, Any] = {
        "socket_timeout": timeout_s,
        "socket_connect_timeout": timeout_s,
        # Each thread uses one connection at a time. By default, redis-py fails the 101st thread.
        "max_connections": 2**31,
    }
    with redis_errors():
        try:
            pool = _pool_of(config.redis, options)
            connection = pool.get_connection()
        except TypeError:
            raise RitaError(
                "A URL under [redis] has an option after `?` that redis-py does not know."
            ) from None
        mode = _describe_server(connection).get(b"mode")
        pool.release(connection)
        if mode == b"sentinel":
            raise RitaError(
                "redis.url leads to a sentinel. Put it in redis.sentinels, and set redis.sentinel_service."
            )
        if mode != b"cluster":
            return redis.Redis.from_pool(pool)
        pool.disconnect()
        # A cluster redirects its clients after a failover, so it needs no pool of ours.
        return redis.RedisCluster.from_url(url, require_full_coverage=False, **options)


def _pool_of(config: RedisConfig, options: dict[str, Any]) -> redis.ConnectionPool:
    url = config.url.get_secret_value()
    # One retry replaces a connection that a restart closed. Every command of ours is safe to repeat.
    retry = Retry(NoBackoff(), 1, (redis.ConnectionError,))
    if not config.sentinels:
        return _FailoverPool.from_url(url, retry=retry, **options)
    sentinel = Sentinel([])
    # From URLs, so that each has its own password and TLS options.
    sentinel.sentinels = [
        redis.Redis.from_url(each.get_secret_value(), retry=retry, **options) for each in config.sentinels
    ]
    options = options | parse_url(url)  # type: ignore[no-untyped-call]
    uses_tls = options.pop("connection_class", None) is redis.SSLConnection
    return _SentinelPool(config.sentinel_service, sentinel, ssl=uses_tls, retry=retry, **options)  # type: ignore[no-untyped-call]


class _FailoverPool(redis.ConnectionPool):
    """Reopens connections that may lead to a server that is no longer the primary.

    A failover can move the address to another server and leave open connections on the old one, which then
    refuses writes and answers reads with old data. So a connection is reopened when its server says that
    it is a replica, and also after `RECONNECT_EVERY_S`, in case nobody has told the old primary.
    """

    def get_connection(self, *arguments: Any, **options: Any) -> Any:
        connection = super().get_connection(*arguments, **options)
        try:
            with suppress(redis.ConnectionError):  # It is closed now, and the next command opens it again.
                _reopen_if_outdated(connection)
        except BaseException:
            self.release(connection)
            raise
        return connection


class _SentinelPool(_FailoverPool, SentinelConnectionPool):
    """Asks the sentinels for the primary each time that it opens a connection."""


def _reopen_if_outdated(connection: Any) -> None:
    now_s = time.monotonic()
    opened_s, checked_s = getattr(connection, "rita_times", (now_s, now_s))
    if now_s >= checked_s + CHECK_ROLE_EVERY_S:
        checked_s = now_s
        if now_s >= opened_s + RECONNECT_EVERY_S or _describe_server(connection).get(b"role") == b"replica":
            connection.disconnect()
            connection.connect()  # A command would reopen it too, but without asking the sentinels.
            opened_s = now_s
    connection.rita_times = opened_s, checked_s


def _describe_server(connection: Any) -> dict[bytes, Any]:
    """Every user may send HELLO, whereas INFO and ROLE are among the @dangerous commands."""
    connection.send_command("HELLO", connection.get_protocol())
    reply = connection.read_response()
    return reply if isinstance(reply, dict) else dict(zip(reply[::2], reply[1::2], strict=True))


def refuse_eviction(client: Client) -> None:
    """Raises if Redis may evict our keys. They never expire, so only the allkeys policies can do that."""
    with redis_errors():
        nodes: list[Any] = [client]
        if isinstance(client, redis.RedisCluster):
            nodes = list(map(client.get_redis_connection, client.get_primaries()))  # type: ignore[no-untyped-call]
        try:
            # Managed services often turn CONFIG off, but INFO shows the policy too.
            policies = {str(node.info("memory").get("maxmemory_policy")) for node in nodes}
        except NoPermissionError:
            structlog.get_logger().warning(
                "This Redis user may not run INFO, so the eviction policy is not checked. "
                "Grant +info, or make sure that maxmemory-policy does not start with allkeys."
            )
            return
    for policy in policies:
        if policy.startswith("allkeys"):
            raise RitaError(
                f"Redis has maxmemory-policy {policy}, which can evict a project's state. "
                "Set it to noeviction or to a volatile- policy."
            )
