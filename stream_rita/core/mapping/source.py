"""The settings of the relay's mapping, as `.control` records them."""

from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from stream_rita.core.mapping.mapper import tree_of
from stream_rita.core.settings import Table


class SourceFields(Table):
    """Where each outcome field is in the app's event, as a path with dots."""

    individual: str
    value: str
    time: str | None = None
    arm: str | None = None
    id: str | None = None

    @property
    def paths(self) -> dict[str, str]:
        return self.model_dump(exclude_none=True)


class Source(Table):
    """The app's own topic, and the mapping of its events to outcomes."""

    topic: str = Field(pattern=r"^[A-Za-z0-9._-]{1,249}$")
    fields: SourceFields
    where: dict[str, tuple[Any, ...]] = Field(default={})  # The values that each path may have.

    @field_validator("where", mode="before")
    @classmethod
    def _values_by_path(cls, given: Any) -> Any:
        """TOML nests `result.kind = "quiz"`, unless the key is in quotes."""
        if not isinstance(given, dict):
            return given
        flat: dict[str, Any] = {}
        for key, wanted in given.items():
            if isinstance(wanted, dict) and wanted:
                flat |= cls._values_by_path({f"{key}.{inner}": value for inner, value in wanted.items()})
                continue
            flat[key] = wanted if isinstance(wanted, list | tuple) else [wanted]
            if not flat[key] or not all(isinstance(value, str | int | float) for value in flat[key]):
                raise ValueError(f"give {key} text, a number, true or false, or a list of those to match")
        return flat

    @model_validator(mode="after")
    def _paths_fit(self) -> Self:
        tree_of([*self.fields.paths.values(), *self.where])
        return self
