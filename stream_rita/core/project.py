"""A project: the metrics and experiments that share one set of topics."""

from collections.abc import Iterator, Mapping
from typing import Self

from pydantic import Field, model_validator

from stream_rita.core.errors import RitaError
from stream_rita.core.settings import BUCKETS, MOST_SHARDS, Design, Experiment, Identifier, Metric, Table

MOST_CONTEXT_ARMS = 400  # What is learned of attributes has to fit one Kafka record, in a snapshot.
MOST_EXPERIMENTS, MOST_METRICS = 500, 100
_FIXED_IN_PROJECT = ("name", "shards", "salt")
_FIXED_IN_METRIC = ("measure", "goal")
_FIXED_IN_EXPERIMENT = ("metric", "salt", "holdout", "layer")


class ProjectTable(Table):
    """The `[project]` table. All of it is fixed for the project's life."""

    name: Identifier
    shards: int = Field(default=1, ge=1, le=MOST_SHARDS)
    salt: str | None = Field(default=None, max_length=1000)


class Project(ProjectTable):
    """Holds every setting resolved, so nothing that reads it knows which form the file had."""

    salt: str = Field(max_length=1000)  # Seeds the tombstones and the layers.
    metrics: dict[Identifier, Metric]
    experiments: dict[Identifier, Experiment]

    @classmethod
    def of(cls, experiment: Experiment) -> Self:
        """The project that the short form stands for."""
        return cls(
            name=experiment.name,
            shards=experiment.shards,
            salt=experiment.salt,
            metrics={experiment.metric: _metric_of(experiment)},
            experiments={experiment.name: experiment},
        )

    @classmethod
    def resolved(
        cls, table: ProjectTable, metrics: Mapping[str, Metric], designs: Mapping[str, Design]
    ) -> Self:
        """The project that the long form stands for. Raises ValueError for what does not fit together."""
        experiments = {}
        for name, design in designs.items():
            metric = design.metric or (next(iter(metrics)) if len(metrics) == 1 else None)
            if metric is None or metric not in metrics:
                raise ValueError(f"experiments.{name}.metric must be one of the metrics {list(metrics)}")
            own = dict(design) | {"metric": metric, "salt": name if design.salt is None else design.salt}
            experiments[name] = Experiment.model_validate(
                own | dict(_metric_of(metrics[metric])) | {"name": name, "shards": table.shards}
            )
        return cls(
            name=table.name,
            shards=table.shards,
            salt=table.name if table.salt is None else table.salt,
            metrics={name: _metric_of(metric) for name, metric in metrics.items()},
            experiments=experiments,
        )

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        for what, count, most in (
            ("experiments", len(self.experiments), MOST_EXPERIMENTS),
            ("metrics", len(self.metrics), MOST_METRICS),
        ):
            if count > most:
                raise ValueError(f"a project has at most {most} {what}, and this has {count}; remove some")
        size = sum(len(each.context or ()) * len(each.arms) for each in self.experiments.values())
        if size > MOST_CONTEXT_ARMS:
            raise ValueError(
                f"each experiment's attributes in context times its arms add up to {size}, and a project "
                f"takes {MOST_CONTEXT_ARMS}; shorten a context"
            )
        for name, experiment in self.experiments.items():
            if unknown := [
                each for each in (experiment.metric, *experiment.guardrails) if each not in self.metrics
            ]:
                raise ValueError(
                    f"{name} uses the metric {unknown[0]!r}; declare it as [metrics.{unknown[0]}]"
                )
            metric = self.metrics[experiment.metric]
            if (experiment.name, experiment.shards, _metric_of(experiment)) != (name, self.shards, metric):
                raise ValueError(f"{name} does not agree with its project and its metric")
        return self

    def only_experiment(self) -> Experiment:
        """The one with the project's name, or else the only one."""
        if self.name not in self.experiments and len(self.experiments) != 1:
            raise RitaError(
                f"The project has {len(self.experiments)} experiments. Name one with --experiment."
            )
        return self.experiments.get(self.name) or next(iter(self.experiments.values()))

    def fixed_changes(self, recorded: "Project") -> str:
        """Describes the fixed settings that differ from those recorded; empty if none does.

        A metric or an experiment that only one of the two has is no change.
        """
        changes = [*_changes(self, recorded, _FIXED_IN_PROJECT, "the project")]
        for name, metric in self.metrics.items():
            if name in recorded.metrics:
                changes += _changes(metric, recorded.metrics[name], _FIXED_IN_METRIC, f"the metric {name}")
        for name, experiment in self.experiments.items():
            if name in recorded.experiments:
                changes += _changes(
                    experiment,
                    recorded.experiments[name],
                    _FIXED_IN_EXPERIMENT,
                    f"the experiment {name}",
                )
        return "; ".join(changes)


def buckets_of(experiment: Experiment) -> int:
    return round(experiment.traffic * BUCKETS)


def _metric_of(settings: Metric) -> Metric:
    return Metric(measure=settings.measure, goal=settings.goal, range=settings.range)


def _changes(ours: Table, theirs: Table, keys: tuple[str, ...], whose: str) -> Iterator[str]:
    for key in keys:
        if (new := getattr(ours, key)) != (old := getattr(theirs, key)):
            yield f"{key} is {new!r} but {whose} began with {old!r}"
