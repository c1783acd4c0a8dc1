"""The records of `.control`."""

from typing import Annotated, Any, Literal

import msgspec
from xxhash import xxh3_64_intdigest

from stream_rita.core.events import fields
from stream_rita.core.events.fields import Name, Time
from stream_rita.core.mapping.source import Source
from stream_rita.core.settings import Experiment, Schedule, from_plain, to_plain


class _Command(msgspec.Struct, tag_field="type", tag=str.lower, omit_defaults=True, frozen=True):
    def encode(self) -> bytes:
        return msgspec.json.encode(self, enc_hook=to_plain)


class Boundary(_Command, frozen=True):
    period: Annotated[int, msgspec.Meta(ge=1)] | None = None
    time: Time = None
    discard: bool | None = None


class Change(msgspec.Struct, frozen=True):
    """One setting that differs. None stands for a setting that is not there."""

    setting: str
    old: Any
    new: Any


class Settings(_Command, frozen=True):
    """Everything in the config that all workers and relays must agree on."""

    experiment: Experiment
    source: Source | None = None
    schedule: Schedule | None = None
    retention_days: float | Literal["unlimited"] | None = None  # None if it came from format 1.

    @property
    def fingerprints(self) -> set[int]:
        """A hash of each table.

        Defaults are left out, so a setting that a later release adds changes none.
        """
        tables = {"experiment": self.experiment, "schedule": self.schedule}
        stated = tables | ({"source": self.source} if self.source else {})
        plain = (
            (name, table and table.model_dump(mode="json", exclude_defaults=True))
            for name, table in stated.items()
        )
        return {xxh3_64_intdigest(msgspec.json.encode(each, order="sorted")) for each in plain}

    def changes_from(self, earlier: "Settings") -> list[Change]:
        before, after = (_flat(msgspec.json.decode(each.encode())) for each in (earlier, self))
        keys = (key for key in before | after if before.get(key) != after.get(key))
        return [Change(key, before.get(key), after.get(key)) for key in keys]


def _flat(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


class Pause(_Command, frozen=True):
    pass


class Resume(_Command, frozen=True):
    pass


class Override(_Command, frozen=True):
    individual: Name
    arm: str | int | None  # Null clears it. It has no default, so that a misspelt key clears nothing.


class End(_Command, frozen=True):
    arm: str | int


class Forget(_Command, frozen=True):
    individual: Name


Command = Boundary | Settings | Pause | Resume | Override | End | Forget
_decode = msgspec.json.Decoder(Command, dec_hook=from_plain).decode


def decode_command(payload: bytes) -> Command:
    command: Command = fields.decode_one(_decode, payload)
    return command
