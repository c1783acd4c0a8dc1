"""A Redis primary, its replica, and the sentinels that watch them."""

from contextlib import contextmanager
from typing import NamedTuple

from redis import Redis

from stream_rita.local import RedisServer, running
from stream_rita.local.server import HOST
from tests.support.servers import send, wait_until

SERVICE = "Rita"


class SentinelServer(RedisServer):
    name = "Sentinel"
    ready_line = "+monitor master"

    def __init__(self, primary):
        super().__init__({"requirepass": "for-sentinels"})
        self.url, self.primary = self.url.replace("//", "//:for-sentinels@"), primary

    def prepare(self):
        path = self.directory / "sentinel.conf"
        path.write_text(
            f"sentinel monitor {SERVICE} {HOST} {self.primary.port} 2\n"
            f"sentinel down-after-milliseconds {SERVICE} 2000\n"
            f"sentinel failover-timeout {SERVICE} 5000\n"
        )
        server, *options = super().prepare()
        return [server, path, "--sentinel", *options]


def is_linked(replica):
    return send(replica, "INFO", "replication").get("master_link_status") == "up"


class Watched(NamedTuple):
    nodes: list[RedisServer]
    sentinels: list[SentinelServer]

    @property
    def table(self):
        """For `[redis]`."""
        return {"sentinels": [each.url for each in self.sentinels], "sentinel_service": SERVICE}

    def views(self):
        """What each running sentinel knows of the primary."""
        for sentinel in self.sentinels:
            if sentinel.process.poll() is None:
                with Redis.from_url(sentinel.url, decode_responses=True) as client:
                    yield client.sentinel_masters()[SERVICE]

    def roles(self):
        """The primary and the replica, once they are linked and the sentinels could fail over."""

        def settled():
            views = list(self.views())
            ordered[:] = sorted(self.nodes, key=lambda node: node.port != views[0]["port"])
            known = {(view["port"], view["num-slaves"], view["num-other-sentinels"]) for view in views}
            linked = is_linked(ordered[1])
            return linked and known == {(ordered[0].port, 1, 2)}

        ordered = []
        wait_until(settled, "the sentinels agree")
        return ordered

    def wait_for_promotion(self, replica):
        wait_until(lambda: all(view["port"] == replica.port for view in self.views()), "it is promoted")


@contextmanager
def redis_with_sentinels():
    primary, replica = (RedisServer({"repl-diskless-sync-delay": 0}) for _ in range(2))
    sentinels = [SentinelServer(primary) for _ in range(3)]
    with running(primary, replica):
        send(replica, "REPLICAOF", HOST, primary.port)
        # A sentinel that misses the replica at its start looks again only after ten seconds.
        wait_until(lambda: is_linked(replica), "the replica is linked")
        with running(*sentinels):
            yield Watched([primary, replica], sentinels)
