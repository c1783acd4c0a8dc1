"""The settings of a mapping, as the `[source]` table gives them and `.control` records them."""

from typing import Annotated, Any, Self
from zoneinfo import ZoneInfo

from pydantic import Field, FiniteFloat, field_validator, model_validator

from stream_rita.core.mapping.paths import starts_with, tree_of
from stream_rita.core.settings import Table

# One path, or several to try in order.
Paths = str | Annotated[tuple[str, ...], Field(min_length=1)]


class SourceFields(Table):
    """Where each field of an outcome is in the app's event."""

    individual: Paths
    value: Paths
    time: Paths | None = None
    arm: Paths | None = None
    id: Paths | None = None

    @field_validator("*", mode="before")
    @classmethod
    def _are_paths(cls, given: Any) -> Any:
        """pydantic's own message would list the failure of each alternative."""
        paths = given if isinstance(given, list | tuple) and given else [given]
        if given is not None and not all(isinstance(path, str) for path in paths):
            raise ValueError('give a path, such as "user.id", or a list of paths to try in order')
        return given

    @property
    def paths(self) -> dict[str, tuple[str, ...]]:
        """The paths of each field that is mapped."""
        return {
            name: (paths,) if isinstance(paths, str) else paths for name, paths in self if paths is not None
        }


class Source(Table):
    """The app's own topic, and the mapping of its events to outcomes."""

    topic: str = Field(pattern=r"^[A-Za-z0-9._-]{1,249}$")
    fields: SourceFields
    where: dict[str, tuple[Any, ...]] = Field(default={})  # The values that each path may have.
    each: str | None = None  # Where some records hold a list of whole events.
    default: FiniteFloat | None = None  # The value of an event that has none.
    words: dict[str, FiniteFloat] = Field(default={})  # The value that each word stands for.
    timezone: ZoneInfo | None = None  # For times that name no zone.

    @field_validator("where", mode="before")
    @classmethod
    def _values_by_path(cls, given: Any) -> Any:
        """Flattens the tables that TOML makes of `result.kind = "quiz"`."""
        if not isinstance(given, dict):
            return given
        flat: dict[str, Any] = {}
        for path, wanted in given.items():
            if isinstance(wanted, dict) and wanted:
                flat |= cls._values_by_path({f"{path}.{key}": value for key, value in wanted.items()})
                continue
            flat[path] = wanted if isinstance(wanted, list | tuple) else [wanted]
            if not flat[path] or not all(isinstance(value, str | int | float) for value in flat[path]):
                raise ValueError(f"give {path} text, a number, true or false, or a list of those to match")
        return flat

    @model_validator(mode="after")
    def _paths_fit(self) -> Self:
        if self.each is not None and any(starts_with(path, self.each) for path in self.paths):
            raise ValueError(f"with `each`, paths start inside an event; take {self.each!r} off them")
        tree_of(self.paths + ([] if self.each is None else [self.each]))
        return self

    @property
    def paths(self) -> list[str]:
        """Every path that is read from an event."""
        return [*(path for paths in self.fields.paths.values() for path in paths), *self.where]
