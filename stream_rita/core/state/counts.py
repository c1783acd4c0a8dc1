"""What a shard knows beside its individuals. Lists and dicts are replaced, and never changed in place."""

from collections import Counter
from copy import copy
from typing import Self

import msgspec

from stream_rita.core.closing.summary import Summary
from stream_rita.core.events.timeline import Timeline
from stream_rita.core.policies.base import Common

RECORDS = "records"


class ExperimentState(msgspec.Struct):
    """One experiment's part."""

    on_arm: list[int]  # How many of the shard's members are on each arm, by id.
    shared_before: dict[str, int]  # The shard's `shared` counts when the experiment was added.
    common: Common = []
    favourite: int = 0  # The arm that most were on in the last ranked period, on all shards.
    ended_in: int | None = None  # The period in which lifetime totals stopped.
    events: dict[str, int] = {}  # By fate, for the events that concerned this experiment in particular.
    events_before: dict[str, int] = {}  # All of its fates when the open period began.
    outside: dict[str, int] = {}  # Its events with the fate `outside`, by cause.
    misexposed: int = 0  # Those among them that named an arm other than the default.
    outsiders: int = 0  # Slots that only hold an override.
    summary: Summary | None = None  # The last one, on shard 0.


class ShardState(msgspec.Struct):
    timeline: Timeline
    experiments: dict[str, ExperimentState] = {}  # Without the removed ones.
    # How many events it has read, and the fates that are the same for every experiment.
    shared: dict[str, int] = {}
    rejections: dict[str, int] = {}  # By reason.
    serials: int = 0  # How many serial numbers it has given out.
    decisions: int = 0  # How many it has made, since format 2.

    @property
    def records(self) -> int:
        return self.shared.get(RECORDS, 0)

    def fates(self, experiment: str) -> dict[str, int]:
        """What became of each event since this experiment was added. They add up to those events."""
        own = self.experiments[experiment]
        fates = Counter(self.shared) - Counter(own.shared_before) + Counter(own.events)
        fates["unrelated"] = fates.pop(RECORDS, 0) - fates.total()
        return dict(+fates)

    def copied(self) -> Self:
        """A copy that later records do not change, for other threads to read."""
        experiments = {name: copy(state) for name, state in self.experiments.items()}
        return msgspec.structs.replace(self, timeline=copy(self.timeline), experiments=experiments)


def plus(counts: dict[str, int], more: dict[str, int]) -> dict[str, int]:
    return counts | {key: counts.get(key, 0) + count for key, count in more.items() if count}
