"""The records of `.control`. One that names no experiment means the one with the project's name."""

from typing import Annotated, Any, Literal

import msgspec
from xxhash import xxh3_64_intdigest

from stream_rita.core.events import fields
from stream_rita.core.events.fields import Name, Problem, Refused, Time
from stream_rita.core.mapping.source import Source
from stream_rita.core.project import Project
from stream_rita.core.settings import Design, Experiment, Schedule, from_plain, to_plain

COMMAND_LIMIT_BYTES = 900 * 1024  # Room for the settings of the most experiments, under Kafka's own limit.
ALL = "*"

Period = Annotated[int, msgspec.Meta(ge=1)]
Days = Annotated[float, msgspec.Meta(gt=0, le=2**63 / 86_400_000)]  # Kafka's limit is in milliseconds.
Ranges = list[tuple[int, int]]  # Ranges of buckets. Each includes its start, and not its end.


class _Command(msgspec.Struct, tag_field="type", tag=str.lower, omit_defaults=True, frozen=True):
    def encode(self) -> bytes:
        return msgspec.json.encode(self, enc_hook=to_plain)


class Boundary(_Command, frozen=True):
    """Closes the open period of one experiment, of all for "*", or of each that `periods` names."""

    period: Period | None = None
    time: Time = None
    discard: bool | None = None
    experiment: str | None = None
    periods: dict[str, Period] | None = None


class Change(msgspec.Struct, frozen=True):
    """One setting that differs. None stands for a setting that is not there."""

    setting: str
    old: Any
    new: Any


class Settings(_Command, frozen=True):
    """Everything in the config that all workers, relays and lookups must agree on."""

    project: Project = None  # type: ignore[assignment]  # `__post_init__` fills it in from a short form.
    source: Source | None = None
    schedule: Schedule | None = None
    retention_days: Days | Literal["unlimited"] | None = None  # None if it came from format 1.
    ranges: dict[str, Ranges] = {}  # Each experiment's reserved buckets. Any that are missing are chosen.
    experiment: Experiment | None = None  # The short form.

    def __post_init__(self) -> None:
        if self.project is None:
            if self.experiment is None:
                raise ValueError("Object missing required field `experiment`")
            msgspec.structs.force_setattr(self, "project", Project.of(self.experiment))
        msgspec.structs.force_setattr(self, "experiment", None)

    @property
    def fingerprints(self) -> set[int]:
        """A hash of each table, by which a worker recognises a file that was recorded before.

        Defaults are left out, so a setting that a later release adds changes no hash.
        """
        tables = {"project": self.project, "schedule": self.schedule}
        stated = tables | ({"source": self.source} if self.source else {})
        plain = (
            (name, table and table.model_dump(mode="json", exclude_defaults=True))
            for name, table in stated.items()
        )
        return {xxh3_64_intdigest(msgspec.json.encode(each, order="sorted")) for each in plain}

    def changes_from(self, earlier: "Settings") -> list[Change]:
        """The differences, by their names in the long form. A whole metric or experiment counts as one."""
        before, after = earlier._tables(), self._tables()
        changes = []
        for kind in ("metrics", "experiments"):
            old, new = before[kind], after[kind]
            for name in [name for name in old | new if (name in old) != (name in new)]:
                changes.append(Change(f"{kind}.{name}", old.pop(name, None), new.pop(name, None)))
        before, after = _flat(before), _flat(after)
        keys = (key for key in before | after if before.get(key) != after.get(key))
        return changes + [Change(key, before.get(key), after.get(key)) for key in keys]

    def _tables(self) -> dict[str, Any]:
        project, own = self.project, set(Design.model_fields)
        source = self.source and self.source.model_dump(mode="json", exclude_defaults=True)
        mapped = source.pop("metrics", {}) if source else {}
        return {
            "metrics": {
                name: to_plain(each) | mapped.get(name, {}) for name, each in project.metrics.items()
            },
            "experiments": {
                name: each.model_dump(mode="json", include=own) for name, each in project.experiments.items()
            },
            "source": source,
            "schedule": self.schedule and to_plain(self.schedule),
            "retention_days": self.retention_days,
        }


def _flat(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


class Pause(_Command, frozen=True):
    experiment: str | None = None


class Resume(_Command, frozen=True):
    experiment: str | None = None


class Off(_Command, frozen=True):
    experiment: str | None = None
    why: Annotated[str, msgspec.Meta(max_length=1000)] | None = None


class On(_Command, frozen=True):
    experiment: str | None = None


class Override(_Command, frozen=True):
    individual: Name
    arm: str | int | None  # Null clears it. It has no default, so that a misspelt key clears nothing.
    experiment: str | None = None


class End(_Command, frozen=True):
    arm: str | int
    experiment: str | None = None


class Forget(_Command, frozen=True):
    individual: Name


Command = Boundary | Settings | Pause | Resume | Off | On | Override | End | Forget
_decode = msgspec.json.Decoder(Command, dec_hook=from_plain).decode


def decode_command(payload: bytes) -> Command:
    command: Command = fields.decode_one(_decode, payload, COMMAND_LIMIT_BYTES)
    if isinstance(command, Settings):
        try:  # Checkpoints store the settings as MessagePack, whose integers have only 64 bits.
            msgspec.msgpack.encode(command, enc_hook=to_plain)
        except OverflowError:
            detail = "the settings hold a whole number of over 64 bits; write it as text"
            raise Refused(Problem("invalid_field", detail)) from None
    return command
