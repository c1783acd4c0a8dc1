"""What to do about each kind of rejected record, and the latest example of it."""

from contextlib import suppress

import msgspec

from stream_rita.backends.inbox import read_batches
from stream_rita.backends.kafka.clients import Denied
from stream_rita.backends.ports import Log
from stream_rita.core.formats.outputs import Rejection

_LOOK_BACK = 500  # Offsets of each partition.

REMEDIES = {
    "invalid_json": "Send each record as one JSON object, in UTF-8.",
    "unknown_schema": (
        "Check that the record's schema is in the registry that [source] names, and has no rules for "
        "readers, such as encryption."
    ),
    "invalid_avro": "Check that the record was written for a Schema Registry, with the schema that it names.",
    "invalid_protobuf": "Check that the record was written with the schema that its id names.",
    "missing_field": "Add the missing field to the event, or correct its path in [source].",
    "invalid_field": "Send the field in the form that the event contract gives.",
    "out_of_range": "Correct the value, or widen the metric's range.",
    "unknown_arm": "Send the arm exactly as the lookup spelled it.",
    "unknown_experiment": "Correct the experiment's name in the command.",
    "too_large": "Send smaller records, with only the fields that are needed.",
    "wrong_partition": "Key each record by its individual, and use Java's partitioner.",
    "future_period": "Send the open period's number in a boundary, or leave it out.",
    "future_time": "Send a boundary when it is due, and check the sender's clock.",
    "fixed_setting": "Put the setting back, or start a new experiment.",
    "refused_change": "Run `stream-rita apply --dry-run`, which says what is refused.",
    "forgotten": "Do not override someone who was forgotten.",
}


class Examples:
    """Holds the latest record of each reason near the end of `.rejected`, and keeps them current."""

    def __init__(self) -> None:
        self._read: tuple[dict[int, int], dict[int, int]] = {}, {}
        self._found: dict[str, Rejection] = {}

    def latest(self, log: Log) -> dict[str, Rejection]:
        partitions = range(log.describe()["rejected"].partitions)
        ends = log.stable_ends("rejected", partitions)
        # What has expired is dropped here too, because a record can name someone who was forgotten.
        starts = {p: max(at, ends[p] - _LOOK_BACK) for p, at in log.starts("rejected", partitions).items()}
        if (starts, ends) != self._read:
            records, found = [], {}
            with suppress(Denied):  # The operator's least rights do not cover these records.
                records = [
                    row for batch in read_batches(log, "rejected", starts, ends) for row in batch.rows()
                ]
            for record in sorted(records, key=lambda record: record.timestamp_ms):
                with suppress(msgspec.DecodeError, UnicodeDecodeError):  # Someone else wrote it.
                    rejection = msgspec.json.decode(record.value, type=Rejection)
                    found[rejection.reason] = rejection
            self._read, self._found = (starts, ends), found
        return self._found
