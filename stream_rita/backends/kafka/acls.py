"""The least Kafka rights that each user of an experiment needs."""

import shlex
from typing import NamedTuple

from stream_rita.backends.config import Config


class Acl(NamedTuple):
    resource: str  # As kafka-acls.sh spells it.
    name: str
    operations: tuple[str, ...]
    prefixed: bool = False


def least_acls(config: Config) -> dict[str, list[Acl]]:
    """By role. Read and Write each imply Describe."""
    name = config.experiment.name

    def topics(suffixes: str, *operations: str) -> list[Acl]:
        return [Acl("topic", f"{name}.{suffix}", operations) for suffix in suffixes.split()]

    return {
        "worker": [
            *topics("outcomes", "Read", "DescribeConfigs"),
            *topics("control journal", "Read", "Write", "DescribeConfigs"),
            *topics("decisions periods rejected", "Write"),
            Acl("group", f"{name}.", ("Read",), prefixed=True),
            Acl("transactional-id", f"{name}.shard-", ("Write",), prefixed=True),
        ],
        "app": [*topics("outcomes", "Write"), *topics("decisions", "Read")],
    }


def acl_commands(config: Config) -> str:
    lines = []
    for role, acls in least_acls(config).items():
        lines.append(f"# {role}")
        for acl in acls:
            words = [
                "kafka-acls.sh",
                "--bootstrap-server",
                config.kafka_settings["bootstrap.servers"],
                "--add",
            ]
            words += ["--allow-principal", f"User:{role}", f"--{acl.resource}", acl.name]
            words += ["--resource-pattern-type", "prefixed"] * acl.prefixed
            lines.append(shlex.join([*words, *(w for op in acl.operations for w in ("--operation", op))]))
    return "\n".join(lines)
