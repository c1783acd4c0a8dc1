"""Reads batches with the function that the docs give to users, and maps records as the relay does."""

import json
import re
from pathlib import Path

import msgspec
import numpy as np

from stream_rita.core.mapping.mapper import Mapper

_DOCUMENTED = {}
exec(
    re.search(
        r"^def events_in.*?(?=```)", (Path(__file__).parents[2] / "docs/events.md").read_text(), re.S | re.M
    )[0],
    _DOCUMENTED,
)
events_in = _DOCUMENTED["events_in"]


def mapped_by(config, records, stamp_ms):
    """Records are bytes, or anything that JSON can hold."""
    payloads = [record if isinstance(record, bytes) else json.dumps(record).encode() for record in records]
    mapped = Mapper(config.vocabulary, config.settings.source).map(payloads)
    mapped.date(np.full(len(mapped.copied), stamp_ms))
    return mapped


def copied_in(mapped, project="x"):
    """The copied events in the short form, by number. The docs' reader must find the same in their JSON."""
    events = list(mapped.batch.events(range(len(mapped.copied)), project))
    written = events_in(json.loads(msgspec.json.encode(mapped.batch)))
    assert [_long_form(event, project) for event in events] == written
    return dict(zip(mapped.copied.tolist(), events, strict=True))


def _long_form(event, project):
    event = dict(event)
    if "value" in event:
        event["values"] = {"value": event.pop("value")}
    if "arm" in event:
        event["arms"] = {project: event.pop("arm")}
    return event
