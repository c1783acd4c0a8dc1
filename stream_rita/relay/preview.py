"""Shows what the file's mapping would make of the newest records. It writes nothing."""

from typing import Any

from confluent_kafka import Message

from stream_rita.backends.kafka import KafkaLog
from stream_rita.backends.kafka.ranges import read_range
from stream_rita.config import Config
from stream_rita.core.events.fields import iso_time
from stream_rita.core.mapping.mapped import Mapped
from stream_rita.core.mapping.mapper import Mapper
from stream_rita.relay.formats import Format
from stream_rita.relay.source import describe_source, source_of

_WIDEST_STEP = 50_000  # Offsets of one partition that are read at a time.


def preview(config: Config, count: int) -> list[dict[str, Any]]:
    """A row for each event in the newest `count` records, oldest first."""
    source = source_of(config)
    format, messages = Format(config), newest(KafkaLog(config), source.topic, count)
    mapped = format.map(Mapper(config.vocabulary, source), messages)
    mapped.check_as_worker(config.vocabulary)
    rows: list[dict[str, Any]] = [
        {"partition": messages[record].partition(), "offset": messages[record].offset(), "fate": "skipped"}
        for record in mapped.records
    ]
    for number, outcome in _outcomes(mapped, config.name).items():
        rows[number] |= {"fate": "copied", "outcome": outcome}
    for number, problem in mapped.problems.items():
        rows[number] |= {"fate": "rejected", **problem._asdict()}
    for number, problem in mapped.bad_parts:
        rows[number].setdefault("also_rejected", []).append(problem._asdict())
    # Their other fields are shown, so the mapping can be checked before the app sends arms.
    if mapped.no_arm:
        armless = source.model_copy(update={"fields": source.fields.model_copy(update={"arm": None})})
        outcomes = _outcomes(format.map(Mapper(config.vocabulary, armless), messages), config.name)
        for number in mapped.no_arm:
            rows[number] |= {"fate": "no_arm"} | ({"outcome": outcomes[number]} if number in outcomes else {})
    return rows


def _outcomes(mapped: Mapped, project: str) -> dict[int, Any]:
    events = mapped.batch.events(range(len(mapped.copied)), project)
    dated = (event | {"time": iso_time(event["time"])} if "time" in event else event for event in events)
    return dict(zip(mapped.copied.tolist(), dated, strict=True))


def newest(log: KafkaLog, topic: str, count: int) -> list[Message]:
    """Oldest first. It does not wait for open transactions."""
    partitions = range(describe_source(log, topic).partitions)
    starts, ends = log.offsets(topic, partitions, "start"), log.offsets(topic, partitions, "stable")
    found: dict[int, list[Message]] = {partition: [] for partition in partitions}
    step = 2 * count
    # Markers, aborted records and compaction leave offsets without a record, so it goes back in steps.
    while ends := {p: end for p, end in ends.items() if end > starts[p] and len(found[p]) < count}:
        earlier = {partition: max(starts[partition], end - step) for partition, end in ends.items()}
        for messages in read_range(log, topic, earlier, ends):
            for message in messages:
                found[message.partition() or 0].append(message)
        ends, step = earlier, min(8 * step, _WIDEST_STEP)
    in_order = (sorted(messages, key=lambda message: message.offset() or 0) for messages in found.values())
    last = (message for messages in in_order for message in messages[-count:])
    return sorted(last, key=lambda message: message.timestamp()[1])[-count:]
