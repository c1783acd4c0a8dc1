"""The records of `.control`."""

from typing import Annotated, Literal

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


class Settings(_Command, frozen=True):
    """Everything in the config that all workers and relays must agree on."""

    experiment: Experiment
    source: Source | None = None
    schedule: Schedule | None = None
    retention_days: float | Literal["unlimited"] | None = None  # None leaves the topics as they are.

    @property
    def fingerprint(self) -> int:
        """Leaves out defaults, so that a setting which a later release adds does not change it."""
        plain = msgspec.to_builtins(
            self, enc_hook=lambda table: table.model_dump(mode="json", exclude_defaults=True)
        )
        return xxh3_64_intdigest(msgspec.json.encode(plain, order="sorted"))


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
