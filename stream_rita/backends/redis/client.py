"""Connects to Redis, on one server or a cluster, and explains its errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.exceptions import AuthenticationError, NoPermissionError, RedisClusterException, RedisError
from redis.retry import Retry

from stream_rita.config import Config
from stream_rita.core.errors import RitaError, Unavailable

TIMEOUT_S = 10.0

Client = redis.Redis | redis.RedisCluster


@contextmanager
def redis_errors() -> Iterator[None]:
    try:
        yield
    except (AuthenticationError, NoPermissionError) as error:
        raise Unavailable(f"Redis refused us ({error}). Check the user and password in redis.url.") from None
    except redis.OutOfMemoryError:
        raise Unavailable("Redis is full. Raise its maxmemory, or free some of it.") from None
    except (RedisError, RedisClusterException) as error:
        # Redis quotes the arguments of a command that it does not know, and those of HELLO hold the password.
        why = str(error).partition(", with args")[0]
        raise Unavailable(f"Redis failed ({why}). Check redis.url, and that the server is up.") from None


def connect_redis(config: Config, timeout_s: float = TIMEOUT_S) -> Client:
    """Asks the server whether it is part of a cluster, so that one URL serves for both."""
    url = config.redis.url.get_secret_value()
    options: dict[str, Any] = {"socket_timeout": timeout_s, "socket_connect_timeout": timeout_s}
    with redis_errors():
        try:
            # One retry replaces a connection that a restart closed. Every command of ours is safe to repeat.
            client = redis.Redis.from_url(
                url, retry=Retry(NoBackoff(), 1, (redis.ConnectionError,)), **options
            )
            clustered = client.info("cluster").get("cluster_enabled")
        except TypeError:
            raise RitaError("redis.url has an option after `?` that redis-py does not know.") from None
        if not clustered:
            return client
        client.close()
        return redis.RedisCluster.from_url(url, require_full_coverage=False, **options)


def refuse_eviction(client: Client) -> None:
    """Our keys never expire, so only the allkeys policies can evict them. INFO works where CONFIG is off."""
    with redis_errors():
        nodes: list[Any] = [client]
        if isinstance(client, redis.RedisCluster):
            nodes = list(map(client.get_redis_connection, client.get_primaries()))  # type: ignore[no-untyped-call]
        policies = {str(node.info("memory").get("maxmemory_policy")) for node in nodes}
    for policy in policies:
        if policy.startswith("allkeys"):
            raise RitaError(
                f"Redis has maxmemory-policy {policy}, which can evict an experiment's state. "
                "Set it to noeviction or to a volatile- policy."
            )
