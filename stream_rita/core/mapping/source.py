"""The settings of a mapping, as a config gives them and as `.control` records them."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Annotated, Any, Self
from zoneinfo import ZoneInfo

from pydantic import BeforeValidator, Field, FiniteFloat, model_validator

from stream_rita.core.events.fields import MOST_ATTRIBUTES, NAME_LIMIT, NUMBER
from stream_rita.core.mapping.paths import starts_with, tree_of
from stream_rita.core.project import Project
from stream_rita.core.settings import VALUE, Table


def _paths(given: Any) -> Any:
    """pydantic's own message would list the failure of each alternative."""
    paths = given if isinstance(given, list | tuple) and given else [given]
    if not all(isinstance(path, str) for path in paths):
        raise ValueError('give a path, such as "user.id", or a list of paths to try in order')
    return given


def _paths_or_number(given: Any) -> Any:
    return given if type(given) in (int, float) else _paths(given)


def _values_by_path(given: Any) -> Any:
    """Flattens the tables that TOML makes of `result.kind = "quiz"`."""
    if not isinstance(given, dict):
        return given
    flat: dict[str, Any] = {}
    for path, wanted in given.items():
        if isinstance(wanted, dict) and wanted:
            flat |= _values_by_path({f"{path}.{key}": value for key, value in wanted.items()})
            continue
        flat[path] = wanted if isinstance(wanted, list | tuple) else [wanted]
        if not flat[path] or not all(isinstance(value, str | int | float) for value in flat[path]):
            raise ValueError(f"give {path} text, a number, true or false, or a list of those to match")
    return flat


# One path, or several to try in order.
Paths = Annotated[str | tuple[str, ...], BeforeValidator(_paths)]
Value = Annotated[str | tuple[str, ...] | FiniteFloat, BeforeValidator(_paths_or_number)]
# The values that each path may have.
Where = Annotated[dict[str, tuple[Any, ...]], BeforeValidator(_values_by_path)]


def listed(paths: Value | None) -> tuple[str, ...]:
    """A setting's paths. A constant has none."""
    return (paths,) if isinstance(paths, str) else paths if isinstance(paths, tuple) else ()


def _deepest(paths: Value | None) -> list[str]:
    """Leaves out a fallback that ends on the way to an earlier path, as `user` does after `user.id`."""
    given = listed(paths)
    return [
        path for at, path in enumerate(given) if not any(starts_with(other, path) for other in given[:at])
    ]


class MetricMapping(Table):
    """Which of the app's events count for one metric, and with what value."""

    where: Where = Field(default={})
    value: Value | None = None  # None if the relay does not read this metric.
    default: FiniteFloat | None = None  # The value of an event that has none.
    words: dict[str, FiniteFloat] = Field(default={})  # The value that each word stands for.

    @model_validator(mode="after")
    def _has_a_value(self) -> Self:
        if self.value is None and (self.where or self.words or self.default is not None):
            raise ValueError('value is missing; give a path, such as "result.correct", or 1 to count events')
        return self

    @property
    def paths(self) -> list[str]:
        return [*_deepest(self.value), *self.where]


class SourceFields(Table):
    """Where the fields that all metrics share are in the app's event."""

    individual: Paths
    time: Paths | None = None
    id: Paths | None = None
    arms: Paths | None = None  # An object of experiments' names and their arms.
    arm: Paths | None = None  # The short form's. The metric `value` then needs one.


class _Shared(Table):
    """The settings that the `[source]` table and the recorded mapping have in common."""

    topic: str = Field(pattern=r"^[A-Za-z0-9._-]{1,249}$")
    fields: SourceFields
    where: Where = Field(default={})
    attributes: dict[Annotated[str, Field(max_length=NAME_LIMIT)], Paths] = Field(
        default={}, max_length=MOST_ATTRIBUTES
    )
    each: str | None = None  # Where some records hold a list of whole events.
    timezone: ZoneInfo | None = None  # For times that name no zone.


class Source(_Shared):
    """The app's own topic and the whole mapping of its events, in the long form."""

    metrics: dict[str, MetricMapping] = Field(default={})

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if not self.metrics and self.fields.arms is None:
            raise ValueError(
                "[source] maps no value; give `value` under [metrics.NAME], or `fields.value` in the "
                "short form"
            )
        if self.fields.arm is not None and VALUE not in self.metrics:
            raise ValueError("source.fields.arm goes with the metric `value`; use source.fields.arms")
        for name, metric in self.metrics.items():
            for path in metric.where.keys() & self.where.keys():
                if not set(metric.where[path]) & set(self.where[path]):
                    raise ValueError(
                        f"source.where lets through no event of metrics.{name}; move its condition on "
                        f"{path!r} to the metric that it is for"
                    )
        if self.each is not None and any(starts_with(path, self.each) for path in self.paths):
            raise ValueError(f"with `each`, paths start inside an event; take {self.each!r} off them")
        tree_of(self.paths + ([] if self.each is None else [self.each]))
        return self

    @property
    def paths(self) -> list[str]:
        """Every path that is read from an event."""
        settings = [*dict(self.fields).values(), *self.attributes.values()]
        of_metrics = (path for metric in self.metrics.values() for path in metric.paths)
        return list(
            dict.fromkeys([*(p for each in settings for p in _deepest(each)), *self.where, *of_metrics])
        )

    def unmapped_attribute(self, project: Project) -> str | None:
        """Says which attribute an experiment needs and cannot get."""
        for name, experiment in project.experiments.items():
            for key in experiment.eligible:
                if key not in self.attributes:
                    return (
                        f"{name} is open only to some values of {key!r}, which [source] does not map; add "
                        f"its path to source.attributes"
                    )
            for key in experiment.context or ():
                if key not in self.attributes:
                    return (
                        f"{name} has {key!r} in its context, which [source] does not map; add its path to "
                        f"source.attributes"
                    )
        return None

    def with_additions(self, latest: "Source") -> "Source":
        """This mapping, and what the latest adds to it. Those additions need not wait for a boundary."""
        arms = self.fields.arms or latest.fields.arms
        return self._combined(
            latest,
            fields=self.fields.model_copy(update={"arms": arms}),
            attributes=latest.attributes | self.attributes,
            metrics=latest.metrics | self.metrics,
        )

    def keeping(self, earlier: "Source", metrics: Collection[str]) -> "Source":
        """This mapping, with these metrics as the earlier one has them."""
        kept = {name: metric for name, metric in earlier.metrics.items() if name in metrics}
        return self._combined(earlier, metrics=self.metrics | kept)

    def _combined(self, other: "Source", **settings: Any) -> "Source":
        """Two mappings cannot be combined if they are for events of different shapes."""
        if (self.topic, self.each) == (other.topic, other.each):
            with suppress(ValueError):
                return Source(**dict(self) | settings)
        return self


class _TableFields(SourceFields):
    value: Value | None = None


class SourceTable(_Shared):
    """The `[source]` table. If it has `fields.value`, then `where`, `default` and `words` go with that."""

    fields: _TableFields
    default: FiniteFloat | None = None
    words: dict[str, FiniteFloat] = Field(default={})

    def resolved(self, metrics: Mapping[str, MetricMapping]) -> Source:
        """The long form, given each declared metric's own settings. Raises ValueError if they do not fit."""
        settings = _own(_Shared, self)
        settings["fields"] = SourceFields(**_own(SourceFields, self.fields))
        mapped = {
            name: MetricMapping(**_own(MetricMapping, metric))
            for name, metric in metrics.items()
            if metric.value is not None
        }
        for name, metric in mapped.items():
            if isinstance(metric.value, str) and re.match(NUMBER, metric.value):
                raise ValueError(
                    f'metrics.{name}.value is "{metric.value}", which could be a constant or a path; '
                    f'drop the quotes for the constant, or write ["{metric.value}"] for the path'
                )
        if self.fields.value is not None:
            if VALUE not in metrics or VALUE in mapped:
                raise ValueError("source.fields.value is for the short form; move it to [metrics.NAME]")
            mapped[VALUE] = MetricMapping(
                where=settings.pop("where"), value=self.fields.value, default=self.default, words=self.words
            )
        elif self.words or self.default is not None:
            raise ValueError("`default` and `words` go with a value; move them to [metrics.NAME]")
        return Source(**settings, metrics=mapped)


def _own(kind: type[Table], table: Table) -> dict[str, Any]:
    return {name: getattr(table, name) for name in kind.model_fields}
