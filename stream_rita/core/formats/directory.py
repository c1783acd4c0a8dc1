"""What a lookup needs beside an individual's record."""

from typing import Self

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_128_digest

from stream_rita.core.events.lifecycle import Lifecycle
from stream_rita.core.events.timeline import Timeline
from stream_rita.core.policies import load_policy
from stream_rita.core.project import Project
from stream_rita.core.settings import Metric
from stream_rita.core.state.counts import ShardState
from stream_rita.core.state.gate import Learned

NOTICE_START = 32  # How many bytes of a packed notice hold all of its digest.


class Directory(msgspec.Struct):
    """The project as of one offset of `.control`. Whoever has read furthest writes it, so it can be ahead of
    the shard: that is how `off` and a new experiment reach lookups while the workers are down or behind."""

    name: str
    shards: int
    salt: str
    metrics: dict[str, Metric]
    lifecycles: list[Lifecycle]

    @classmethod
    def of(cls, timeline: Timeline) -> Self:
        project, lifecycles = timeline.project, [replace(each, log=()) for each in timeline.live]
        return cls(project.name, project.shards, project.salt, timeline.metrics, lifecycles)

    @property
    def project(self) -> Project:
        """Enough to compare the fixed settings with."""
        experiments = {lifecycle.name: lifecycle.experiment for lifecycle in self.lifecycles}
        return Project.model_construct(
            name=self.name, shards=self.shards, salt=self.salt, metrics=self.metrics, experiments=experiments
        )


class Notice(msgspec.Struct, omit_defaults=True):
    """What the shard has learned that lookups use. The shard is ready for them while Redis has one."""

    # Only with `learned`, which is large. It comes first, so that the first bytes tell two notices apart.
    digest: bytes = b""
    favourites: dict[int, int] = {}  # This and `learned` are by the experiment's number.
    learned: dict[int, Learned] = {}

    @classmethod
    def of(cls, state: ShardState) -> Self:
        notice = cls()
        for lifecycle in state.timeline.live:
            own, experiment = state.experiments[lifecycle.name], lifecycle.experiment
            notice.favourites[lifecycle.number] = own.favourite
            if experiment.context is not None and own.common:
                common = load_policy(experiment).for_lookups(own.common)
                notice.learned[lifecycle.number] = Learned(experiment.arms, common)
        if notice.learned:
            notice.digest = xxh3_128_digest(msgspec.msgpack.encode(notice))
        return notice
