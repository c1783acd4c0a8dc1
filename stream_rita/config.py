"""Reads a project's TOML file, with the environment on top."""

import difflib
import os
import tomllib
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self, get_args, get_origin
from urllib.parse import urlsplit

import redis.connection
from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict, SettingsError

from stream_rita.core.errors import RitaError
from stream_rita.core.events.commands import Settings
from stream_rita.core.events.decoding import Vocabulary, vocabulary_of
from stream_rita.core.events.timeline import Timeline
from stream_rita.core.mapping.source import MetricMapping, SourceTable
from stream_rita.core.project import Project, ProjectTable
from stream_rita.core.settings import (
    NAME_PATTERN,
    Design,
    Experiment,
    Identifier,
    Metric,
    Retention,
    Schedule,
    Table,
)

ENV_PREFIX = "STREAM_RITA_"
CONFIG_LIMIT_BYTES = 1024 * 1024
USUAL_PARTITIONS = 12
NAME_RULE = "text of up to 100 letters, digits, - and _, which starts with a letter or digit"
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d"


def _checked_redis_url(url: SecretStr) -> SecretStr:
    try:
        options = redis.connection.parse_url(url.get_secret_value())  # type: ignore[no-untyped-call]
        parts = urlsplit(url.get_secret_value())
        if parts.scheme != "unix" and "@" in parts.path + parts.fragment + parts.query.split("=")[0]:
            raise ValueError  # A raw / # or ? ended the host early, inside the password.
    except ValueError:  # Its message can quote a piece of the password.
        raise ValueError(
            "give a URL such as redis://host:6379/0 or rediss://:password@host:6379/0, "
            "with special characters in the password percent-encoded"
        ) from None
    if "decode_responses" in options:
        raise ValueError("take decode_responses out of it, as the project's records are binary")
    return url


RedisUrl = Annotated[SecretStr, AfterValidator(_checked_redis_url)]


class RedisConfig(Table):
    """The `[redis]` table. Any sentinels give the primary's host and port, and `url` gives the rest."""

    url: RedisUrl = SecretStr("redis://localhost:6379/0")
    sentinels: tuple[RedisUrl, ...] = ()
    sentinel_service: str = ""

    @model_validator(mode="after")
    def _sentinel_is_complete(self) -> Self:
        if bool(self.sentinels) != bool(self.sentinel_service):
            raise ValueError(
                "give both sentinels and sentinel_service, the name that they monitor, or neither"
            )
        if self.sentinels and self.url.get_secret_value().startswith("unix:"):
            raise ValueError("sentinels give a host and a port, so url must start with redis:// or rediss://")
        return self


class TopicsConfig(Table):
    """How missing topics are created, and how long those that hold ids keep their records."""

    partitions: int | None = Field(default=None, ge=1, le=4096)
    replication: int | None = Field(default=None, ge=1)
    retention_days: Retention | None = None


class MetricConfig(Metric, MetricMapping):
    """A `[metrics.NAME]` table: what its values mean, and where the relay finds them."""


class SourceConfig(SourceTable):
    """The `[source]` table. The registry's settings hold secrets, so they are never recorded."""

    schema_registry: dict[str, SecretStr] | None = None

    @field_validator("schema_registry", mode="before")
    @classmethod
    def _client_names(cls, given: Any) -> Any:
        given = {"url": given} if isinstance(given, str) else given
        return dotted(given) if isinstance(given, dict) else given


def _fits_a_header(secret: SecretStr) -> SecretStr:
    """A secret from a file often ends in a line break, which no request could match."""
    if not (stripped := secret.get_secret_value().strip()):
        raise ValueError("it is blank; give a long random text, or leave it out")
    return SecretStr(stripped)


HeaderSecret = Annotated[SecretStr, Field(min_length=1), AfterValidator(_fits_a_header)]


class ServeConfig(Table):
    token: HeaderSecret | None = None  # For lookups.
    events_token: HeaderSecret | None = None  # Without it, no events are taken.


class ConsoleConfig(Table):
    password: HeaderSecret | None = None  # Without it, the console listens only on loopback.


class Config(BaseSettings):
    """A whole config, in either form. `settings` is the part of it that is recorded."""

    model_config = SettingsConfigDict(
        env_prefix=ENV_PREFIX,
        env_nested_delimiter="__",
        extra="forbid",
        frozen=True,
        hide_input_in_errors=True,
    )

    experiment: Experiment | None = None  # The short form, in place of the next three tables.
    project: ProjectTable | None = None
    metrics: dict[Identifier, MetricConfig] = {}
    experiments: dict[Identifier, Design] = {}
    kafka: dict[str, SecretStr] = Field(default={}, validate_default=True)
    redis: RedisConfig = RedisConfig()
    topics: TopicsConfig = TopicsConfig()
    schedule: Schedule | None = None
    source: SourceConfig | None = None
    serve: ServeConfig = ServeConfig()
    console: ConsoleConfig = ConsoleConfig()

    @classmethod
    def settings_customise_sources(
        cls, settings_cls: type[BaseSettings], *_: PydanticBaseSettingsSource, **sources: Any
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return sources["env_settings"], sources["init_settings"]

    @field_validator("kafka", mode="before")
    @classmethod
    def _librdkafka_names(cls, given: Any) -> Any:
        return {"bootstrap.servers": "localhost:9092", **dotted(given)} if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.partitions % self.shards:
            raise ValueError("topics.partitions must be a multiple of shards")
        return self

    @cached_property
    def settings(self) -> Settings:
        """The part of this config that is recorded in `.control`, in the long form."""
        if self.experiment and not (self.project or self.metrics or self.experiments):
            project = Project.of(self.experiment)
        elif self.project and not self.experiment:
            project = Project.resolved(self.project, self.metrics, self.experiments)
        elif self.experiment:
            raise ValueError(
                "[experiment] is the short form of a whole project; move it to [experiments.NAME]"
            )
        else:
            raise ValueError(
                "experiment is missing; add [experiment], or [project] with [metrics.NAME] and "
                "[experiments.NAME]"
            )
        mappings = {name: self.metrics.get(name, MetricMapping()) for name in project.metrics}
        source = self.source.resolved(mappings) if self.source else None
        if source and (unmapped := source.unmapped_attribute(project)):
            raise ValueError(unmapped)
        return Settings(project, source, self.schedule, self.topics.retention_days)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """The metrics and arms as this file has them. The recorded settings may be newer."""
        return vocabulary_of(Timeline.at_start(self.settings))

    @property
    def name(self) -> str:
        return self.settings.project.name

    @property
    def shards(self) -> int:
        return self.settings.project.shards

    @property
    def partitions(self) -> int:
        """For `.outcomes` and `.decisions`: by default the first multiple of `shards` from 12."""
        return self.topics.partitions or USUAL_PARTITIONS + -USUAL_PARTITIONS % self.shards

    @property
    def kafka_settings(self) -> dict[str, str]:
        return {key: value.get_secret_value() for key, value in self.kafka.items()}


def dotted(table: dict[str, Any], prefix: str = "") -> dict[str, str]:
    """Turns nested TOML keys and variables' underscores into librdkafka's names, such as `sasl.password`."""
    flat: dict[str, str] = {}
    for key, value in sorted(table.items(), key=lambda item: "_" in item[0]):  # Variables go last, and win.
        name = prefix + (key if key == "log_level" else key.replace("_", "."))
        if isinstance(value, dict):
            flat |= dotted(value, name + ".")
        elif isinstance(value, list):
            flat[name] = ",".join(map(str, value))
        else:
            flat[name] = str(value).lower() if isinstance(value, bool) else str(value)
    return flat


def load_config(path: str | Path) -> Config:
    if_missing = "Name another file, which a command takes as --config, or run `stream-rita init`."
    return config_from(read_toml(path, if_missing), str(path))


def read_toml(path: str | Path, if_missing: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            content = file.read(CONFIG_LIMIT_BYTES + 1)
        if len(content) > CONFIG_LIMIT_BYTES:
            raise RitaError(f"{path} is over 1 MiB, which no config is. Check the path.")
        return tomllib.loads(content.decode("utf-8-sig"))
    except FileNotFoundError:
        raise RitaError(f"{path} does not exist. {if_missing}") from None
    except OSError as error:
        raise RitaError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise RitaError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        quotes = str(error).startswith("Invalid value") or any(q.encode() in content for q in _CURLY_QUOTES)
        remedy = "Text goes in straight double quotes." if quotes else "Correct it there."
        if "\u00a0".encode() in content:
            remedy = "Replace no-break spaces with ordinary ones."
        raise RitaError(f"{path} is not valid TOML: {error}. {remedy}") from None


def config_from(tables: dict[str, Any], origin: str = "The config") -> Config:
    _refuse_misspelt_variables()
    try:
        # BaseSettings would take a key that starts with an underscore for one of its own options.
        return Config(**{key.replace("_", "-", key.startswith("_")): table for key, table in tables.items()})
    except ValidationError as error:
        raise not_valid(origin, Config, error, "experiment" if "project" in tables else None) from None
    except SettingsError as error:
        raise RitaError(f"A {ENV_PREFIX} variable is not valid: {error}. Write a list as JSON.") from None


def not_valid(
    origin: str, model: type[BaseModel], error: ValidationError, unfit: str | None = None
) -> RitaError:
    """No key of the table `unfit` is suggested in place of an unknown one."""
    known = [key for key in _known_keys(model) if key[0] != unfit]
    # A misspelt key is also a missing one, and the misspelling is the cause.
    details = sorted(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
    return RitaError("\n  ".join([f"{origin} is not valid:", *(_describe(known, each) for each in details)]))


def _refuse_misspelt_variables() -> None:
    """Ignoring a misspelt variable would silently leave a default in force, such as localhost.

    Only clear misspellings are refused, as Kubernetes sets variables with this prefix for services.
    """
    keys = [*_known_keys(Config), ("kafka", "bootstrap_servers")]
    known = {"_".join(key): "__".join(key) for key in keys if len(key) > 1}
    for variable in filter(lambda name: name.startswith(ENV_PREFIX), os.environ):
        name = variable.removeprefix(ENV_PREFIX).lower()
        table, nested, rest = name.partition("__")
        if nested and table not in Config.model_fields:
            meant = difflib.get_close_matches(table, Config.model_fields, 1, 0)[0] + nested + rest
        elif not (meant := known.get(name, "")):
            continue
        raise RitaError(f"{variable} is not a setting; the nearest is {ENV_PREFIX}{meant.upper()}")


def _known_keys(model: type[BaseModel], place: tuple[str, ...] = ()) -> list[tuple[str, ...]]:
    keys = []
    for name, field in model.model_fields.items():
        keys.append((*place, name))
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                named = ("NAME",) if get_origin(field.annotation) is dict else ()
                keys += _known_keys(kind, (*place, name, *named))
    return keys


def _describe(known: list[tuple[str, ...]], detail: ErrorDetails) -> str:
    place = tuple(map(str, detail["loc"]))
    name = ".".join(place)
    if detail["type"] == "extra_forbidden":

        def likeness(key: tuple[str, ...]) -> float:
            same_table = key[:-1] in (place[:-1], (place[0], "NAME", *place[2:-1]))
            return difflib.SequenceMatcher(None, key[-1], place[-1].lower()).ratio() + 0.2 * same_table

        return f"{name} is not a setting; the nearest is {'.'.join(max(known, key=likeness))}"
    if place[-1:] == ("measure",) and detail["type"] in ("missing", "literal_error"):
        return f'{name} must be "level" (a running score), "mean" (a score an exercise) or "sum" (an amount)'
    if detail["type"] == "missing":
        return f"{name} is missing; add it"
    breaks_the_pattern = detail.get("ctx", {}).get("pattern") == NAME_PATTERN
    if breaks_the_pattern or place in (("experiment", "name"), ("project", "name")):
        return f"{name.removesuffix('.[key]')} must be {NAME_RULE}"
    if place[-1:] == ("[key]",):
        return f"the name {place[-2]!r} in {'.'.join(place[:-2])}: {detail['msg']}"
    return f"{name or 'config'}: {detail['msg'].removeprefix('Value error, ')}"
