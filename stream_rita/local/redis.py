"""One Redis server."""

from collections.abc import Mapping

from stream_rita.local.install import program
from stream_rita.local.server import HOST, Server
from stream_rita.local.workspace import Command


class RedisServer(Server):
    """`settings` are redis.conf directives of one value each. Changes apply at the next start.

    It restarts empty, unless a client sent SAVE or a setting makes it save to disk.
    """

    name = "Redis"
    ready_line = "Ready to accept connections"

    def __init__(self, settings: Mapping[str, object] | None = None) -> None:
        super().__init__()
        self.url = f"redis://{HOST}:{self.port}/0"
        self.settings: dict[str, object] = {
            "bind": HOST,
            "port": self.port,
            "maxmemory-policy": "noeviction",
            "save": "",
            **(settings or {}),
        }

    def prepare(self) -> Command:
        options = [word for key, value in self.settings.items() for word in (f"--{key}", str(value))]
        return [program("redis-server", "redis-server"), *options]
