"""The least Kafka rights that each role in a project needs."""

import shlex
from typing import NamedTuple

from stream_rita.config import Config


class Acl(NamedTuple):
    resource: str  # As kafka-acls.sh spells it.
    name: str
    operations: tuple[str, ...]
    prefixed: bool = False


def least_acls(config: Config) -> dict[str, list[Acl]]:
    """The rights of each role. Read and Write each imply Describe."""
    name = config.name

    def topics(suffixes: str, *operations: str) -> list[Acl]:
        return [Acl("topic", f"{name}.{suffix}", operations) for suffix in suffixes.split()]

    def groups(suffixes: str, operation: str) -> list[Acl]:
        return [Acl("group", f"{name}.{suffix}", (operation,)) for suffix in suffixes.split()]

    # librdkafka looks for a group's coordinator even in a consumer that never joins or commits.
    reading = groups("reader", "Describe")
    roles = {
        "worker": [
            *topics("outcomes", "Read", "DescribeConfigs"),
            *topics("control journal snapshots", "Read", "Write", "Delete", "DescribeConfigs"),
            # It reads these back to check and repair its last transaction.
            *topics("decisions periods rejected history", "Read", "Write"),
            *groups("workers progress", "Read"),
            *reading,
            Acl("transactional-id", f"{name}.shard-", ("Write",), prefixed=True),
        ],
        "app": [*topics("outcomes", "Write"), *topics("decisions", "Read")],
        "operator": [
            *topics("outcomes journal snapshots", "Read", "DescribeConfigs"),
            *topics("control", "Read", "Write", "DescribeConfigs"),
            *topics("decisions periods history", "Read"),
            *topics("rejected", "Describe"),
            *groups("workers", "Describe"),
            *reading,
        ],
    }
    if config.source:
        # A close waits until the relay's offsets have passed the end of the app's topic.
        closing = [Acl("topic", config.source.topic, ("Describe",)), *groups("relay", "Describe")]
        roles["worker"] += closing
        roles["operator"] += [*closing, *topics("bookmarks", "Read")]
        roles["relay"] = [
            Acl("topic", config.source.topic, ("Read",)),
            *topics("outcomes bookmarks rejected", "Read", "Write"),  # It reads these back too.
            *topics("bookmarks", "DescribeConfigs"),
            *topics("control snapshots", "Read"),
            *topics("decisions periods journal history", "Describe"),
            *groups("relay", "Read"),
            *reading,
            Acl("transactional-id", f"{name}.relay-", ("Write",), prefixed=True),
        ]
    return roles


def acl_commands(config: Config) -> str:
    lines = [
        "# Add --command-config to log in as an administrator. No role may create topics: a worker that",
        "# misses some prints the commands that do. An app also needs Read on a consumer group of its own.",
        "# Run `replay` as an operator who also has the app's rights,",
        "# and `restore` and `destroy` as an administrator.",
        "# `serve` needs the app's rights if it has an `events_token`.",
    ]
    servers = config.kafka_settings["bootstrap.servers"]
    for role, acls in least_acls(config).items():
        lines.append(f"# {role}")
        for acl in acls:
            words = ["kafka-acls.sh", "--bootstrap-server", servers, "--add"]
            words += ["--allow-principal", f"User:{role}", f"--{acl.resource}", acl.name]
            words += ["--resource-pattern-type", "prefixed"] * acl.prefixed
            lines.append(shlex.join([*words, *(w for op in acl.operations for w in ("--operation", op))]))
    return "\n".join(lines)
