"""Gives each worker and relay of a trial its own way to Kafka and Redis, through proxies on loopback."""

from typing import NamedTuple

from stream_rita.local.server import HOST
from tests.support.proxy import Proxy

MOST_PROCESSES = 6


class Link(NamedTuple):
    kafka: Proxy
    redis: Proxy

    @property
    def variables(self):
        return {
            "STREAM_RITA_KAFKA__BOOTSTRAP_SERVERS": f"{HOST}:{self.kafka.port}",
            "STREAM_RITA_REDIS__URL": f"redis://{HOST}:{self.redis.port}/0",
        }


def links_to(broker, redis, stack):
    """Call it before the broker starts.

    A client goes to the address that its listener advertises, so each link needs a listener of its own.
    The test's own clients stay on the broker's first listener, and no fault reaches them.
    """
    links, settings = [], broker.settings
    settings["advertised.listeners"] = settings["listeners"]
    for number in range(MOST_PROCESSES):
        link = Link(*(stack.enter_context(Proxy(port)) for port in (broker.hold_port(), redis.port)))
        settings["listeners"] += f",LINK{number}://{HOST}:{link.kafka.target}"
        settings["advertised.listeners"] += f",LINK{number}://{HOST}:{link.kafka.port}"
        settings["listener.security.protocol.map"] += f",LINK{number}:PLAINTEXT"
        settings[f"listener.name.link{number}.num.network.threads"] = 1
        links.append(link)
    return links
