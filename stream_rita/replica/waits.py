"""What a shard's generators yield while they cannot go on."""

from collections.abc import Generator
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Wait(NamedTuple):
    reason: str  # One word, for a metric's label.
    detail: str  # A sentence that says what is awaited, and what to check.


# Yields a `Wait` when it is held up and None when it has moved on, until it has its result.
Waiting = Generator[Wait | None, None, T]


def for_transaction(topic: str) -> Wait:
    return Wait(
        topic,
        f"Waiting for records of the {topic} topic. A transaction that is still open there holds them back, "
        "or their broker is away.",
    )
