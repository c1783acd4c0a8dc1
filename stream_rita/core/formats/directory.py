"""What a lookup needs beside an individual's record."""

from typing import Self

import msgspec
from msgspec.structs import replace

from stream_rita.core.events.lifecycle import Lifecycle
from stream_rita.core.events.timeline import Timeline
from stream_rita.core.project import Project
from stream_rita.core.settings import Metric
from stream_rita.core.state.counts import ShardState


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


class Notice(msgspec.Struct):
    """What the shard has learned that lookups use. The shard is ready for them while Redis has one."""

    favourites: dict[int, int]  # By the experiment's number.

    @classmethod
    def of(cls, state: ShardState) -> Self:
        return cls({each.number: state.experiments[each.name].favourite for each in state.timeline.live})
